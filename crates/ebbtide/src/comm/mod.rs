//! Communicators: joining, splitting and ending them.

mod agreement;
mod calling;
mod collectives;
mod group;
mod in_flight;

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

pub use group::Group;
pub use in_flight::{Finished, InFlight};

use crate::backend::{Joined, Link};
use crate::engine::Member;
use crate::host::Transport;
use crate::notices::Peers;
use crate::{
    BackendKind, CollectiveError, CommId, Error, FailureCause, Pool, Reduce, Result, Runtime,
    Stream,
};

impl CommId {
    /// Makes an id that serves for one join. On CUDA, this process must live until that has ended.
    pub fn new(runtime: &Runtime) -> Result<Self> {
        runtime.engine.backend.new_comm_id()
    }
}

/// One rank's end of a group of ranks. Clones are handles to it, and any thread may use them.
///
/// Every rank must make the same collective calls in the same order. Each call takes the caller's
/// stream, runs after the work queued there, and returns an [`InFlight`]. A call that a peer does
/// not join within [its deadline](Self::with_deadline) fails the communicator, and so does a peer that dies or
/// aborts; join a new one to go on.
///
/// ```
/// use ebbtide::{BackendKind, CommId, Communicator, Reduce, Result, Runtime};
///
/// let open = || Runtime::builder().backend(BackendKind::Host).open();
/// let id = CommId::new(&open()?)?;
/// let ranks = [0, 1].map(|rank| std::thread::spawn(move || -> Result<Vec<u32>> {
///     let runtime = open()?;
///     let (stream, comm) = (runtime.stream()?, Communicator::join(&runtime, id, rank, 2)?);
///     let x = stream.upload(&[10 + rank as u32])?;
///     stream.read(&comm.all_reduce(&stream, x, Reduce::Sum)?.wait(&stream)?)
/// }));
/// for rank in ranks {
///     assert_eq!(rank.join().unwrap()?, [21]);
/// }
/// # Ok::<(), ebbtide::Error>(())
/// ```
#[derive(Clone)]
pub struct Communicator {
    member: Arc<Member>,
    inline: bool,
    /// `Duration::MAX` is none.
    deadline: Duration,
}

/// How a pool is registered with NCCL.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Registration {
    /// As user buffers.
    Buffers,
    /// As a symmetric window, which needs NCCL 2.29.7. Registering is then itself a collective.
    Window,
}

impl Communicator {
    /// Joins as `rank` of `world`, and waits for the others, at most for the `join_deadline`
    /// setting. The rank need not be the device's number.
    pub fn join(runtime: &Runtime, id: CommId, rank: usize, world: usize) -> Result<Self> {
        let (backend, timeout) = (&runtime.engine.backend, runtime.settings().join_deadline);
        Self::connect(runtime, rank, world, || {
            let Joined { link, wires } = backend.join(&id, rank, world, timeout)?;
            Ok((link, wires.map(|wires| Peers::new(wires, rank, world))))
        })
    }

    /// Joins ranks of the host backend that a transport connects, such as MPI processes.
    pub fn join_over(runtime: &Runtime, transport: Arc<dyn Transport>) -> Result<Self> {
        if runtime.device().backend != BackendKind::Host {
            return Err(Error::Unsupported("only the host backend runs over a transport".into()));
        }
        let (rank, world) = (transport.rank(), transport.world());
        Self::connect(runtime, rank, world, || {
            Ok((crate::backend::host::link_over(transport)?, None))
        })
    }

    fn connect(
        runtime: &Runtime,
        rank: usize,
        world: usize,
        link: impl FnOnce() -> Result<(Arc<dyn Link>, Option<Peers>)>,
    ) -> Result<Self> {
        let _span = tracing::info_span!("join", rank, world).entered();
        if rank >= world || i32::try_from(world).is_err() {
            return Err(Error::InvalidArgument(format!(
                "there is no rank {rank} in a world of {world}"
            )));
        }
        let stream = runtime.engine.create_stream(true)?;
        stream.set_name("collectives");
        runtime.engine.ensure_headroom()?;
        let (link, peers) = link().map_err(|error| match error {
            Error::Timeout { after, .. } => {
                let (operation, sequence, cause) = ("join", 0, FailureCause::Deadline(after));
                Error::Collective(Box::new(CollectiveError {
                    spoilt: None,
                    rank,
                    world,
                    operation,
                    sequence,
                    cause,
                }))
            }
            other => other,
        })?;
        let member = Member::start(stream, link, peers, rank, world)?;
        Ok(Self { member, inline: false, deadline: runtime.settings().deadline })
    }

    /// This rank's number.
    pub fn rank(&self) -> usize {
        self.member.watchdog.rank
    }

    /// The number of ranks.
    pub fn world(&self) -> usize {
        self.member.watchdog.world
    }

    /// The communicator's own stream.
    pub fn stream(&self) -> &Stream {
        Stream::wrap(&self.member.stream)
    }

    /// A handle to the same communicator whose calls run on the caller's stream. That saves two
    /// waits, and lets nothing overlap.
    pub fn inline(&self) -> Self {
        Self { inline: true, ..self.clone() }
    }

    /// A handle to the same communicator whose collectives, sends and receives have this deadline
    /// in place of the `deadline` setting. With `None` they wait for as long as the peers live, as
    /// an idle pipeline stage must; an abort or a shutdown still ends them.
    ///
    /// A call's time runs from when the calls before it have finished. Nor does time count, for a
    /// wait on the host or another communicator's call, while that is queued behind a call with a
    /// longer deadline. A graph's launch has the longest deadline of the calls that it captured.
    ///
    /// ```
    /// # use ebbtide::*;
    /// # fn next_batch(comm: &Communicator, stream: &Stream, into: Buffer<u32>) -> Result<Buffer<u32>> {
    /// comm.with_deadline(None).receive(stream, into, 0)?.synchronize()
    /// # }
    /// ```
    pub fn with_deadline(&self, deadline: Option<Duration>) -> Self {
        Self { deadline: deadline.unwrap_or(Duration::MAX), ..self.clone() }
    }

    /// Fails if the communicator has.
    pub fn check(&self) -> Result<()> {
        self.member.watchdog.check(u64::MAX)
    }

    /// Fails the communicator on every rank, from any thread and without blocking. Unfinished calls
    /// end with an error, and their buffers are reused only once their stream has drained. Another
    /// communicator fails too if it has a call queued behind one of them.
    ///
    /// Reads and collectives on streams that followed those calls fail, until the communicator is
    /// dropped or a replacement is joined. A buffer that they wrote cannot be read until all of it
    /// is written again.
    pub fn abort(&self) {
        self.member.watchdog.abort();
    }

    /// Waits for its calls, then frees it, each within the `shutdown_deadline` setting. Drop its
    /// graphs first. Dropping the last handle does the same in the background.
    pub fn shutdown(&self) -> Result<()> {
        self.member.watchdog.begin_closing(false);
        self.member.watchdog.wait_until_closed()
    }

    /// The `ncclComm_t`, valid until the communicator fails or ends. Calls made with it are not
    /// tracked and have no deadline.
    pub fn nccl_handle(&self) -> Option<cudarc::nccl::sys::ncclComm_t> {
        self.member.watchdog.link.nccl_handle().map(|handle| handle as _)
    }

    /// Runs each collective at several sizes and waits for them. NCCL takes memory at first use,
    /// so call this on every rank before sizing a cache or capturing a graph. It leaves out
    /// all-to-all, which connects every pair of ranks: a program that uses it should make one too.
    pub fn warm_up(&self) -> Result<()> {
        let _tag = crate::tag("warm-up");
        let (runtime, stream, world) = (self.runtime(), self.stream(), self.world());
        runtime.engine.ensure_headroom()?;
        runtime.charge("NCCL", || {
            // NCCL picks its protocol and its channels by size.
            for len in [1usize, 16 << 10, 1 << 20].map(|len| len.div_ceil(world)) {
                let (mut part, mut whole) = (stream.alloc::<f32>(len)?, stream.alloc(len * world)?);
                stream.fill(&mut part, 0.0)?;
                let own = self.own_calls("warm-up");
                own.run(stream, |calls| calls.all_gather(&part, &mut whole))?;
                own.run(stream, |calls| calls.all_reduce(&mut whole, Reduce::Sum))?;
                own.run(stream, |calls| calls.reduce_scatter(&whole, &mut part, Reduce::Sum))?;
                own.run(stream, |calls| calls.broadcast(&mut part, 0))?.synchronize()?;
            }
            Ok(())
        })
    }

    /// Registers a pool made with [`PoolOptions::registered`](crate::PoolOptions::registered), so
    /// that NCCL may skip its own copies. If one rank passes registered buffers to a call, all must.
    ///
    /// If the communicator fails, a late peer may still write into that memory. The pool's buffers
    /// can then no longer be used, and it takes new memory for the next ones.
    pub fn register(&self, pool: &Pool, registration: Registration) -> Result<()> {
        self.runtime().engine.check_owns(&pool.inner.engine, "pool")?;
        self.member.watchdog.register(&pool.inner, registration == Registration::Window)
    }

    /// Makes one communicator of the ranks that give each `color`, ordered by `key` and then by
    /// rank. Every rank must call it; one that gives no colour gets no communicator.
    pub fn split(&self, color: Option<u32>, key: u32) -> Result<Option<Self>> {
        let choices = self.exchange("split", &[color.map_or(u64::MAX, u64::from), key.into()])?;
        let choice = |rank: usize| (choices[2 * rank], choices[2 * rank + 1]);
        let same_color = |&rank: &usize| color.map(u64::from) == Some(choice(rank).0);
        let mut members: Vec<usize> = (0..self.world()).filter(same_color).collect();
        members.sort_by_key(|&rank| choice(rank).1);

        let (watchdog, timeout) = (&self.member.watchdog, self.runtime().settings().join_deadline);
        let peers = watchdog.peers.as_ref().and_then(|peers| peers.split(&members));
        // A split that breaks off leaves this link unusable too.
        let fail = |error| {
            watchdog.fail(match error {
                Error::Timeout { after, .. } => FailureCause::Deadline(after),
                other => FailureCause::Transport(other.to_string()),
            })
        };
        let split = || {
            watchdog.blocking_call("split", || watchdog.link.split(&members, timeout).map_err(fail))
        };
        let Some(rank) = members.iter().position(|&rank| rank == self.rank()) else {
            return split().map(|_| None);
        };
        let left_out = || Error::Unavailable("the split left this rank out".into());
        Self::connect(self.runtime(), rank, members.len(), || {
            Ok((split()?.ok_or_else(left_out)?, peers))
        })
        .map(Some)
    }

    fn runtime(&self) -> &Runtime {
        Runtime::wrap(&self.member.watchdog.engine)
    }
}

impl fmt::Debug for Communicator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Communicator(rank {} of {})", self.rank(), self.world())
    }
}
