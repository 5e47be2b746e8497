//! Gives each rank all the rows of a sum, and moves only those that it does not hold yet.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use hetrun_core::{Error, cannot};
use hetrun_engine::cluster::placement::Cluster;
use hetrun_engine::os::shared_buffer::SharedBuffer;
use hetrun_engine::protocol::Comm;
use hetrun_engine::rank::room;
use memmap2::MmapMut;

use super::agree::AgreedRows;
use super::resident::ResidentRows;
use super::settings::{LocalRows, Place};

/// A buffer for rows that are not registered is kept for the next call, up to this size.
pub(crate) const KEPT_BYTES_MAX: usize = 16 << 20;

/// For a source's constants, and for the two tables that a cut-off sorts. Small ones serve the next call too.
pub(crate) type BoundBuffers = [Option<SharedBuffer>; 3];

#[derive(Clone, Copy)]
pub(crate) enum TableRole {
    Items,
    Targets,
}

/// All rows, for a callback. They are aligned for any type.
pub(crate) enum CallbackRows<'a> {
    Own(&'a [u8]),
    Gathered(MmapMut),
    Resident(Arc<SharedBuffer>),
}

impl CallbackRows<'_> {
    pub(crate) fn bytes(&self) -> &[u8] {
        match self {
            Self::Own(bytes) => bytes,
            Self::Gathered(map) => map,
            Self::Resident(buffer) => buffer.bytes(),
        }
    }
}

/// One table's way to every rank. All ranks make the same.
pub(crate) struct Transfer<'a> {
    pub(crate) role: TableRole,
    pub(crate) rows: &'a LocalRows<'a>,
    pub(crate) table: &'a AgreedRows,
    pub(crate) cluster: &'a Cluster,
}

impl Transfer<'_> {
    fn bytes(&self) -> usize {
        self.table.count.saturating_mul(self.table.row_bytes)
    }

    /// Takes memory with `allocate`, unless a node or a rank lacks the room for a copy of so many `bytes`.
    fn make_room<T>(
        &self,
        comm: &mut Comm,
        bytes: usize,
        allocate: impl FnOnce() -> std::io::Result<T>,
    ) -> Result<T, Error> {
        let what = ["the items", "the targets"][self.role as usize];
        let on_node =
            |index: usize| self.bytes() as f64 * self.cluster.hosts[index].ranks.len() as f64;
        room::check_nodes(self.cluster, what, on_node)?;
        let room =
            room::check_room(what, bytes.saturating_add(room::message_bytes(self.bytes())).max(1));
        comm.agree(
            room.and_then(|()| allocate().map_err(cannot(&format!("hold {what} in memory")))),
        )
    }

    /// Puts the rows of all ranks into `all`. A rank that has passed them all may give none.
    fn fill(&self, comm: &mut Comm, all: Option<&mut [u8]>) -> Result<(), Error> {
        let Some(counts) = &self.table.counts else {
            all.into_iter().for_each(|all| all.copy_from_slice(self.rows.bytes));
            return Ok(());
        };
        let lengths: Vec<usize> = counts.iter().map(|count| count * self.table.row_bytes).collect();
        comm.all_gather(&self.rows.bytes[..lengths[comm.rank()]], &lengths, all)
    }

    /// `earlier`, if it has the room and nothing else holds it.
    fn reuse(&self, earlier: Option<Arc<SharedBuffer>>) -> Option<SharedBuffer> {
        let mut buffer = Arc::into_inner(earlier?)?;
        buffer.try_resize(self.bytes()).then_some(buffer)
    }

    fn resident(&self) -> Option<Arc<SharedBuffer>> {
        let registration = self.rows.registration.filter(|_| self.table.is_resident)?;
        registration.lock().as_ref().map(|resident| Arc::clone(&resident.buffer))
    }
}

/// What one runtime keeps of its transfers.
pub(crate) struct Transfers {
    /// No other runtime of the process has this ID.
    pub(crate) runtime: u64,
    /// Those of registered arrays so far.
    count: u64,
    /// By [`TableRole`]. They have the same size on every rank.
    kept: [Option<Arc<SharedBuffer>>; 2],
}

impl Transfers {
    pub(crate) fn new() -> Self {
        static RUNTIMES: AtomicU64 = AtomicU64::new(0);
        Self { runtime: RUNTIMES.fetch_add(1, Relaxed), count: 0, kept: [None, None] }
    }

    /// A callback reads the caller's own memory, where that has all rows.
    pub(crate) fn for_callback<'a>(
        &mut self,
        comm: &mut Comm,
        transfer: &Transfer<'a>,
    ) -> Result<CallbackRows<'a>, Error> {
        let Transfer { rows, table, .. } = *transfer;
        if rows.place == Place::Everywhere || comm.size() == 1 {
            return Ok(CallbackRows::Own(rows.bytes));
        } else if rows.registration.is_some() {
            return self.for_workers(comm, transfer).map(CallbackRows::Resident);
        }
        let bytes = if table.own.len() == table.count { 0 } else { transfer.bytes() };
        let map = || (bytes > 0).then(|| MmapMut::map_anon(bytes)).transpose();
        let mut copy = transfer.make_room(comm, bytes, map)?;
        transfer.fill(comm, copy.as_deref_mut())?;
        Ok(copy.map_or(CallbackRows::Own(rows.bytes), CallbackRows::Gathered))
    }

    /// All rows, in memory that a worker process can map.
    pub(crate) fn for_workers(
        &mut self,
        comm: &mut Comm,
        transfer: &Transfer<'_>,
    ) -> Result<Arc<SharedBuffer>, Error> {
        if let Some(buffer) = transfer.rows.shared.cloned().or_else(|| transfer.resident()) {
            return Ok(buffer);
        }
        let (bytes, registration) = (transfer.bytes(), transfer.rows.registration);
        let kept = &mut self.kept[transfer.role as usize];
        let mut buffer = match registration {
            // One rank may have a copy to write over where another has none, so all must be asked.
            Some(registration) => {
                let earlier = transfer.reuse(registration.lock().take().map(|it| it.buffer));
                let new_bytes = if earlier.is_some() { 0 } else { bytes };
                transfer.make_room(comm, new_bytes, || {
                    earlier.map_or_else(|| SharedBuffer::new(bytes), Ok)
                })?
            }
            None => match transfer.reuse(kept.take()) {
                Some(buffer) => buffer,
                None => transfer.make_room(comm, bytes, || SharedBuffer::new(bytes))?,
            },
        };
        transfer.fill(comm, Some(buffer.bytes_mut()))?;
        if registration.is_some() {
            buffer.seal();
        }
        let buffer = Arc::new(buffer);
        if let Some(registration) = registration {
            self.count += 1;
            *registration.lock() = Some(ResidentRows {
                runtime: self.runtime,
                transfer: Some(self.count),
                count: transfer.table.count,
                row_bytes: transfer.table.row_bytes,
                own: transfer.table.own.clone(),
                buffer: Arc::clone(&buffer),
            });
        } else if bytes <= KEPT_BYTES_MAX {
            *kept = Some(Arc::clone(&buffer));
        }
        Ok(buffer)
    }
}
