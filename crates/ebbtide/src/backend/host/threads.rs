//! The transport between threads of one process.

use std::collections::{HashMap, HashSet, VecDeque};
use std::io;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};

use super::Transport;
use crate::backend::monitor::Monitor;
use crate::lock;
use crate::notices::{Inboxes, Wires};
use crate::{CommId, Error, Result};

/// The rooms that still wait for a rank.
static GATHERING: Mutex<Vec<Arc<Room>>> = Mutex::new(Vec::new());

struct Room {
    id: [u8; 128],
    world: usize,
    state: Monitor<RoomState>,
    inboxes: Arc<Inboxes>,
}

#[derive(Default)]
struct RoomState {
    present: HashSet<usize>,
    /// By sender, receiver and channel.
    mail: HashMap<(usize, usize, u16), VecDeque<Vec<u8>>>,
}

impl RoomState {
    fn is_empty(&self, route: (usize, usize, u16)) -> bool {
        self.mail.get(&route).is_none_or(VecDeque::is_empty)
    }
}

pub(super) struct Threads {
    room: Arc<Room>,
    rank: usize,
}

pub(super) fn new_id() -> CommId {
    static ISSUED: AtomicU64 = AtomicU64::new(0);
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    let mut bytes = [0; 128];
    bytes[..8].copy_from_slice(&ISSUED.fetch_add(1, Ordering::Relaxed).to_le_bytes());
    bytes[8..12].copy_from_slice(&std::process::id().to_le_bytes());
    bytes[12..28].copy_from_slice(&now.as_nanos().to_le_bytes());
    CommId::from_bytes(bytes)
}

impl Threads {
    /// Waits until every rank has called this with the same id.
    pub fn join(id: &CommId, rank: usize, world: usize, timeout: Duration) -> Result<Self> {
        let room = enter(id.to_bytes(), rank, world)?;
        drop(room.state.wait_for(timeout, |s| s.present.len() == world));

        // The last rank may be arriving right now; the list's lock settles who was first.
        let mut gathering = lock(&GATHERING);
        let mut state = room.state.lock();
        if state.present.len() == world {
            drop(state);
            return Ok(Self { room, rank });
        }
        state.present.remove(&rank);
        if state.present.is_empty() {
            gathering.retain(|other| !Arc::ptr_eq(other, &room));
        }
        Err(Error::Timeout { what: "joining the communicator", after: timeout })
    }

    pub fn wires(&self) -> Box<dyn Wires> {
        self.room.inboxes.wires(self.rank, self.room.world)
    }
}

fn enter(id: [u8; 128], rank: usize, world: usize) -> Result<Arc<Room>> {
    let mut gathering = lock(&GATHERING);
    let index = gathering.iter().position(|room| room.id == id);
    let index = index.unwrap_or_else(|| {
        let (state, inboxes) = (Monitor::default(), Arc::default());
        gathering.push(Arc::new(Room { id, world, state, inboxes }));
        gathering.len() - 1
    });
    let room = Arc::clone(&gathering[index]);
    if room.world != world {
        return Err(Error::InvalidArgument(format!(
            "rank {rank} joins a world of {world}, but an earlier rank joined a world of {}",
            room.world
        )));
    }
    let (is_new, present) =
        room.state.update(|state| (state.present.insert(rank), state.present.len()));
    if !is_new {
        return Err(Error::InvalidArgument(format!(
            "rank {rank} has already joined this communicator"
        )));
    }
    if present == world {
        gathering.swap_remove(index);
    }
    Ok(room)
}

/// It never hangs up: as between GPUs, nothing in the data's path shows that a peer has gone.
impl Transport for Threads {
    fn rank(&self) -> usize {
        self.rank
    }

    fn world(&self) -> usize {
        self.room.world
    }

    fn send(&self, to: usize, channel: u16, message: Vec<u8>) -> io::Result<()> {
        self.room.state.update(|state| {
            let queue = state.mail.entry((self.rank, to, channel)).or_default();
            queue.push_back(message);
            Ok(())
        })
    }

    /// Waits for the receiver to take them, so that a sender cannot run ahead without bound.
    fn delivered(&self, to: usize, channel: u16, timeout: Duration) -> io::Result<bool> {
        let route = (self.rank, to, channel);
        Ok(self.room.state.wait_for(timeout, |state| state.is_empty(route)).is_empty(route))
    }

    fn receive(&self, from: usize, channel: u16, timeout: Duration) -> io::Result<Option<Vec<u8>>> {
        let route = (from, self.rank, channel);
        let mut state = self.room.state.wait_for(timeout, |state| !state.is_empty(route));
        let message = state.mail.get_mut(&route).and_then(VecDeque::pop_front);
        if message.is_some() && state.is_empty(route) {
            self.room.state.notify();
        }
        Ok(message)
    }
}
