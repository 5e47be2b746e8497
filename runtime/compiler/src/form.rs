//! Which of the forms of function a kernel file defines.

use hetrun_core::{Error, Reduction};
use serde::{Deserialize, Serialize};

use crate::request::Request;
use crate::source::Source;
use crate::table::Table;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Form {
    /// Whether the function chooses its outputs itself.
    pub is_scatter: bool,
    /// Whether each target is an output.
    pub has_targets: bool,
    /// Whether the sum is over every pair of an item and a target.
    pub has_pairs: bool,
    /// Whether the function puts its values into `out`.
    pub has_out: bool,
}

/// A parameter of the function that points to some reals.
pub struct Pointer {
    pub parameter: usize,
    /// `item`, `target` or `out`.
    pub noun: &'static str,
    pub length: usize,
    /// Says what sets the length.
    pub width: String,
}

impl Form {
    /// Checks the file's function against the options that were given.
    pub fn of(source: &Source<'_>, request: &Request) -> Result<Self, Error> {
        let (name, caller) = (source.name(), request.caller);
        let (has_outputs, has_targets) = (request.outputs.is_some(), request.targets.is_some());
        let wanted = Self {
            is_scatter: false,
            has_targets: !has_outputs,
            has_pairs: has_outputs && has_targets,
            has_out: request.values.is_some(),
        };
        let found = match (source.function("term"), source.function("scatter")) {
            (Some(function), None) | (None, Some(function)) => function,
            (Some(_), Some(_)) => {
                return Err(Error::input(format!(
                    "{name} defines both term and scatter; keep one"
                )));
            }
            (None, None) => {
                return Err(Error::input(format!(
                    "{name} defines neither term nor scatter; write {}",
                    wanted.signature()
                )));
            }
        };
        let is_scatter = found.name == "scatter";
        let form = Self { is_scatter, ..wanted };
        if is_scatter && !has_outputs {
            let outputs = caller.option_with("outputs", "N");
            return Err(Error::input(format!("{name}:{}: scatter needs {outputs}", found.line)));
        }
        if is_scatter && (form.has_out || request.reduction != Reduction::Sum) {
            let given = match form.has_out {
                true => caller.option("values"),
                false => caller.reduction(request.reduction),
            };
            return Err(Error::input(format!(
                "{name}:{}: scatter adds single values to its outputs; with {given}, write {}",
                found.line,
                wanted.signature()
            )));
        }
        // Whether each parameter is a pointer, and whether it is constant. A row is shared by all
        // its terms, so it must not be written to.
        let (row, value, out) = ((true, true), (false, false), (true, false));
        let mut kinds = match form {
            Self { has_pairs: true, .. } => vec![row, row, value],
            _ => vec![row, if form.has_targets { row } else { value }],
        };
        let kind = |words: &Vec<&str>| {
            let is_pointer = words.contains(&"*") || words.contains(&"[");
            (is_pointer, is_pointer && words.contains(&"const"))
        };
        let found_kinds: Vec<_> = found.parameters.iter().map(kind).collect();
        let lacks_values = !form.has_out && found.is_void && found_kinds.last() == Some(&out);
        kinds.extend(form.has_out.then_some(out));
        if found_kinds == kinds && (is_scatter || found.is_void == form.has_out) {
            return Ok(form);
        }
        let options =
            [("outputs", has_outputs), ("targets", has_targets), ("values", form.has_out)];
        let given = options.iter().filter(|option| option.1);
        let given = given.map(|(name, _)| caller.option(name)).collect::<Vec<_>>().join(" and ");
        let hint = match lacks_values && !is_scatter {
            true => format!("; to fill out, give {}", caller.option_with("values", "V")),
            false if !has_outputs && found_kinds.contains(&value) => {
                format!("; for a term that takes j, give {}", caller.option_with("outputs", "N"))
            }
            false => String::new(),
        };
        let (line, signature) = (found.line, form.signature());
        Err(Error::input(format!("{name}:{line}: with {given}, this must be {signature}{hint}")))
    }

    /// The place of `out` among the parameters, if the function has it.
    pub fn out_parameter(self) -> Option<usize> {
        self.has_out.then_some(2 + usize::from(self.has_pairs))
    }

    /// Refuses a function that plainly goes past the end of one of its `pointers`.
    pub fn check_columns(self, source: &Source<'_>, pointers: &[Pointer]) -> Result<(), Error> {
        let function = source.function(self.function());
        for pointer in pointers {
            let greatest = function.and_then(|it| source.greatest_index(it, pointer.parameter));
            if let Some((index, line)) = greatest.filter(|(index, _)| *index >= pointer.length) {
                let what = match pointer.noun {
                    "out" => format!("uses out[{index}]"),
                    _ => format!("reads [{index}] of a row"),
                };
                let (name, width) = (source.name(), &pointer.width);
                return Err(Error::input(format!("{name}:{line}: this {what}, but {width}")));
            }
        }
        Ok(())
    }

    /// Refuses a function that adds to a value of `out` which starts at infinity, and which it never sets.
    pub fn check_accumulation(self, source: &Source<'_>, request: &Request) -> Result<(), Error> {
        let out = self.out_parameter().filter(|_| request.reduction != Reduction::Sum);
        let indices = out.and_then(|out| source.indices(self.function(), out)).unwrap_or_default();
        let text = |at: usize| source.tokens.get(at).map_or("", |token| token.text);
        let with = |is_operator: fn([&str; 2]) -> bool| {
            let found =
                indices.iter().filter(move |it| is_operator([it.end + 1, it.end + 2].map(text)));
            found.map(|it| (source.literal(it.clone()), source.tokens[it.end].line))
        };
        let is_set = |index: Option<usize>| {
            with(|[first, second]| first == "=" && second != "=")
                .any(|(other, _)| other.zip(index).is_none_or(|(a, b)| a == b))
        };
        let is_infinite = |index| request.reduction != Reduction::Softmax || index == Some(0);
        match with(|operator| matches!(operator, ["+" | "-", "="]))
            .find(|(index, _)| is_infinite(*index) && !is_set(*index))
        {
            Some((_, line)) => {
                let name = request.caller.reduction(request.reduction);
                let cause =
                    format!("with {name}, this value of out starts at infinity; set it to 0 first");
                Err(Error::input(source.at_line(line, &cause)))
            }
            None => Ok(()),
        }
    }

    /// The function's pointers, given the `tables`, which are the items and any targets.
    pub fn pointers(self, tables: &[Table<'_>], request: &Request) -> Vec<Pointer> {
        let rows = ["item", "target"].into_iter().zip(tables).enumerate();
        let rows = rows.map(|(parameter, (noun, table))| Pointer {
            parameter,
            noun,
            length: table.columns,
            width: table.describe_width(),
        });
        let out = self.out_parameter().zip(request.values).map(|(parameter, length)| {
            let width = format!("{} is {length}", request.caller.option("values"));
            Pointer { parameter, noun: "out", length, width }
        });
        rows.chain(out).collect()
    }

    pub fn function(self) -> &'static str {
        if self.is_scatter { "scatter" } else { "term" }
    }

    pub fn signature(self) -> String {
        let target = if self.has_targets || self.has_pairs { ", const real *target" } else { "" };
        let j = if self.has_targets { "" } else { ", long j" };
        match self {
            Self { is_scatter: true, .. } => {
                format!("void scatter(const real *item{target}, Sums sums)")
            }
            Self { has_out: true, .. } => {
                format!("void term(const real *item{target}{j}, real *out)")
            }
            _ => format!("real term(const real *item{target}{j})"),
        }
    }
}
