//! The master's own hold on the input, and the centres that a user gives.

use std::fs::File;
use std::path::Path;

use hetrun::{Error, Job};
use memmap2::Mmap;

use super::rows;
use crate::formats::npy::{self, Array};
use crate::formats::read_table;
use crate::formats::table::{Column, Selection, Table, count, spell};

pub struct Input {
    store: Store,
    pub columns: Vec<Column>,
    pub notes: Vec<String>,
}

enum Store {
    /// A `.npy` file, which may be larger than memory.
    Mapped(Mmap),
    Packed(Vec<f64>),
}

impl Input {
    pub fn open(path: &Path, selection: &Selection) -> Result<Self, Error> {
        let name = path.display();
        let file = path.is_file().then(|| File::open(path).ok()).flatten();
        // SAFETY: the map is only read, as numbers that may have any bits. The runtime
        // watches the file, and fails the job if it changes.
        let map = file.and_then(|file| unsafe { Mmap::map(&file) }.ok());
        let Some(map) = map.filter(|map| map.starts_with(npy::MAGIC)) else {
            let table = read_table(path, selection)?;
            let store = Store::Packed(rows::pack(&table));
            return Ok(Self { store, columns: table.sources, notes: table.notes });
        };
        let Array { fields, .. } = Array::parse(&map, selection)
            .and_then(|array| array.check_integers().map(|()| array))
            .map_err(|error| error.at(&name))?;
        let columns = fields.columns;
        let notes = fields.notes.iter().map(|note| format!("{name}: {note}")).collect();
        Ok(Self { store: Store::Mapped(map), columns, notes })
    }

    pub fn is_mapped(&self) -> bool {
        matches!(self.store, Store::Mapped(_))
    }

    /// Whether the workers' input alone says which columns are used: it holds no others.
    pub fn implies_columns(&self) -> bool {
        let Store::Mapped(map) = &self.store else { return true };
        Array::parse(map, &Selection::default()).is_ok_and(|all| {
            all.fields.columns.iter().map(|c| c.index).eq(self.columns.iter().map(|c| c.index))
        })
    }

    /// What the workers get.
    pub fn bytes(&self) -> &[u8] {
        match &self.store {
            Store::Mapped(map) => map,
            Store::Packed(words) => bytemuck::cast_slice(words),
        }
    }

    pub fn job(&self, path: &Path, items: usize, outputs: usize) -> Job {
        match self.store {
            Store::Mapped(_) => Job::from_file(items, outputs, path),
            Store::Packed(_) => Job::new(items, outputs, self.bytes().to_vec()),
        }
    }

    /// Centres with a value for each of the input's columns. They are matched by name, in any
    /// case. Their order counts only if `selection` lists them, or if either file has no names.
    pub fn read_centres(&self, path: &Path, selection: &Selection) -> Result<Table, Error> {
        let (name, mut centres) = (path.display(), read_table(path, selection)?);
        let is_listed = selection.columns.is_some();
        let is_alike = |a: &str, b: &str| a.to_lowercase() == b.to_lowercase();
        let places =
            self.places_in(&centres, |a, b| a == b).or_else(|| self.places_in(&centres, is_alike));
        if let Some(places) = places.filter(|_| !is_listed) {
            let rows = centres.values.chunks(centres.columns);
            centres.values = rows.flat_map(|row| places.iter().map(|&i| row[i])).collect();
            centres.columns = places.len();
            return Ok(centres);
        }
        if centres.columns != self.columns.len() {
            return Err(Error::input(format!(
                "{name} has {}, but the rows to cluster have {}; choose them with --columns or \
                 --init-columns",
                count(centres.columns, "column"),
                self.columns.len()
            )));
        }
        let differ = |(a, b): &(&Column, &Column)| {
            !a.name.is_empty() && !b.name.is_empty() && !is_alike(&a.name, &b.name)
        };
        match centres.sources.iter().zip(&self.columns).find(differ).filter(|_| !is_listed) {
            Some((given, own)) => Err(Error::input(format!(
                "{name} has the column {given} where the rows to cluster have {own}; give \
                 --init-columns with those of its columns that stand for {}, in that order",
                spell(&self.columns, &self.columns)
            ))),
            None => Ok(centres),
        }
    }

    /// Where each of the input's columns is in `table`, if each has one of its own there.
    fn places_in(&self, table: &Table, is_same: fn(&str, &str) -> bool) -> Option<Vec<usize>> {
        let mut is_taken = vec![false; table.columns];
        let place = |own: &Column| {
            let is_match =
                |&i: &usize| !own.name.is_empty() && is_same(&table.sources[i].name, &own.name);
            let mut places = (0..table.columns).filter(is_match);
            let place = places.next().filter(|_| places.next().is_none())?;
            (!std::mem::replace(&mut is_taken[place], true)).then_some(place)
        };
        self.columns.iter().map(place).collect()
    }
}
