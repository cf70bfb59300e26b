//! Collectives, built from messages.
//!
//! Each element is reduced by exactly one rank, which sends the others the result, so every
//! rank ends with the same bits. A message ends with the size of the whole operation, so that
//! ranks that disagree get an error, not each other's leftovers.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use super::Transport;
use super::memory::Span;
use super::reduce::reduce;
use crate::Reduce;
use crate::backend::{Call, Operation};

/// The most data in one message; a multiple of every element's size.
const PIECE: usize = 1 << 20;

/// How long an abort may go unnoticed.
const TIMEOUT: Duration = Duration::from_millis(5);

/// A link's channels. Ranks may order a group's sends and collectives differently, and split
/// while both are running, so each has its own.
#[derive(Clone, Copy)]
pub(super) enum Lane {
    Collective,
    PointToPoint,
    Split,
}

impl Lane {
    pub const ALL: [Self; 3] = [Self::Collective, Self::PointToPoint, Self::Split];
}

/// Some of a transport's ranks, and the channels that they share.
pub(super) struct Peers {
    pub transport: Arc<dyn Transport>,
    /// The transport's rank for each of ours.
    pub members: Vec<usize>,
    pub rank: usize,
    pub first_channel: u16,
    /// As NCCL's kernels do, an aborted call stops waiting and goes on sending what it has.
    pub sends_after_abort: bool,
}

impl Peers {
    pub fn channel(&self, lane: Lane) -> u16 {
        self.first_channel + lane as u16
    }

    pub fn others(&self) -> impl Iterator<Item = usize> {
        (0..self.members.len()).filter(|&peer| peer != self.rank)
    }
}

/// An error is the text that the link reports as its fault.
type Outcome<T = ()> = Result<T, String>;

/// Traffic on one lane, for one operation of `total` bytes.
pub(super) struct Exchange<'a> {
    pub peers: &'a Peers,
    pub lane: Lane,
    pub total: usize,
    pub interrupted: &'a dyn Fn() -> bool,
}

/// Offsets and lengths. Nothing still makes one piece, so that the ranks stay in step.
fn pieces(bytes: usize) -> impl Iterator<Item = (usize, usize)> {
    let offsets = (0..bytes.max(1)).step_by(PIECE);
    offsets.map(move |offset| (offset, PIECE.min(bytes - offset)))
}

impl Exchange<'_> {
    fn is_careless(&self) -> bool {
        self.peers.sends_after_abort && !matches!(self.lane, Lane::Split) && (self.interrupted)()
    }

    fn poll<T>(
        &self,
        peer: usize,
        attempt: impl Fn(&dyn Transport, usize, u16) -> std::io::Result<Option<T>>,
    ) -> Outcome<T> {
        let (address, channel) = (self.peers.members[peer], self.peers.channel(self.lane));
        while !(self.interrupted)() || self.is_careless() {
            match attempt(&*self.peers.transport, address, channel) {
                Ok(Some(value)) => return Ok(value),
                Ok(None) => {}
                Err(error) => return Err(format!("cannot reach rank {peer}: {error}")),
            }
        }
        Err(format!("gave up waiting for rank {peer}"))
    }

    pub fn send(&self, to: usize, data: &[u8]) -> Outcome {
        pieces(data.len()).try_for_each(|(offset, bytes)| {
            self.poll(to, |transport, to, channel| {
                let total = (self.total as u64).to_le_bytes();
                let message = [&data[offset..][..bytes], &total].concat();
                transport.send(to, channel, message).map(Some)
            })
        })
    }

    pub fn flush(&self, to: usize) -> Outcome {
        self.poll(to, |transport, to, channel| {
            Ok((self.is_careless() || transport.delivered(to, channel, TIMEOUT)?).then_some(()))
        })
    }

    fn receive_piece(&self, from: usize, bytes: usize) -> Outcome<Vec<u8>> {
        let mut message = self.poll(from, |transport, from, channel| match self.is_careless() {
            true => Ok(Some([&vec![0; bytes][..], &(self.total as u64).to_le_bytes()].concat())),
            false => transport.receive(from, channel, TIMEOUT),
        })?;
        let (data, total) = message.split_last_chunk().unwrap_or((&[], &[0; 8]));
        let (theirs, ours) = (u64::from_le_bytes(*total), self.total as u64);
        if theirs != ours || data.len() != bytes {
            return Err(format!(
                "rank {from} made a different call, on {theirs} bytes where this one has {ours}"
            ));
        }
        message.truncate(bytes);
        Ok(message)
    }

    pub fn receive(&self, from: usize, into: &mut [u8]) -> Outcome {
        pieces(into.len()).try_for_each(|(offset, bytes)| {
            into[offset..][..bytes].copy_from_slice(&self.receive_piece(from, bytes)?);
            Ok(())
        })
    }

    /// Reduces everyone's `part(self.rank)` into `output`.
    unsafe fn reduce_scatter(
        &self,
        call: &Call,
        how: Reduce,
        part: impl Fn(usize) -> Span,
        output: Span,
    ) -> Outcome {
        let (rank, world) = (self.peers.rank, self.peers.members.len());
        if world == 1 {
            // SAFETY: see `run`.
            unsafe { part(rank).copy_to(output.address) };
            return Ok(());
        }
        for peer in self.peers.others() {
            // SAFETY: see `run`.
            self.send(peer, unsafe { part(peer).get() })?;
        }
        for (offset, bytes) in pieces(output.bytes) {
            let parts = (0..world).map(|peer| match peer == rank {
                // SAFETY: see `run`. It is copied because the output may be the same memory.
                true => Ok(unsafe { part(rank).part(offset, bytes).get() }.to_vec()),
                false => self.receive_piece(peer, bytes),
            });
            let parts = parts.collect::<Outcome<Vec<_>>>()?;
            // SAFETY: see `run`.
            reduce(call.dtype, how, &parts, unsafe { output.part(offset, bytes).get_mut() });
        }
        Ok(())
    }

    /// Fills in every part but this rank's, which is already in place.
    unsafe fn all_gather(&self, part: impl Fn(usize) -> Span) -> Outcome {
        for peer in self.peers.others() {
            // SAFETY: see `run`.
            self.send(peer, unsafe { part(self.peers.rank).get() })?;
        }
        for peer in self.peers.others() {
            // SAFETY: see `run`.
            self.receive(peer, unsafe { part(peer).get_mut() })?;
        }
        Ok(())
    }

    unsafe fn collective(&self, call: &Call) -> Outcome {
        let (rank, world) = (self.peers.rank, self.peers.members.len());
        let (input, output) = operands(call);
        let nth = |first: Span, peer: usize| first.part(peer * first.bytes, first.bytes);
        let share = |whole: Span, peer: usize| {
            let edge = |peer: usize| call.count * peer / world * call.dtype.size();
            whole.part(edge(peer), edge(peer + 1) - edge(peer))
        };
        // SAFETY: see `run`.
        unsafe {
            match call.operation {
                Operation::AllReduce(how) => {
                    self.reduce_scatter(call, how, |p| share(input, p), share(output, rank))?;
                    self.all_gather(|peer| share(output, peer))?;
                }
                Operation::ReduceScatter(how) => {
                    self.reduce_scatter(call, how, |peer| nth(input, peer), output)?;
                }
                Operation::AllGather => {
                    input.copy_to(nth(output, rank).address);
                    self.all_gather(|peer| nth(output, peer))?;
                }
                Operation::Broadcast { root } if root == rank => {
                    self.peers.others().try_for_each(|p| self.send(p, input.get()))?;
                }
                Operation::Broadcast { root } => self.receive(root, output.get_mut())?,
                Operation::Send { .. }
                | Operation::Receive { .. }
                | Operation::AllToAllSend { .. }
                | Operation::AllToAllReceive { .. } => return Ok(()),
            }
        }
        self.peers.others().try_for_each(|peer| self.flush(peer))
    }
}

/// For reduce-scatter's input and all-gather's output, the first rank's part.
fn operands(call: &Call) -> (Span, Span) {
    let bytes = (call.count * call.dtype.size()) as u64;
    (Span::new(call.input, bytes), Span::new(call.output, bytes))
}

/// Runs a group. Every send starts before anything waits, so no order of calls can deadlock.
///
/// # Safety
/// The calls' memory must be mapped, and nothing else may write it or read their outputs.
pub(super) unsafe fn run(peers: &Peers, calls: &[Call], interrupted: &dyn Fn() -> bool) -> Outcome {
    let exchange =
        |lane, call| Exchange { peers, lane, total: operands(call).0.bytes, interrupted };
    let mut to_self = VecDeque::new();
    for call in calls {
        if let Operation::Send { to } | Operation::AllToAllSend { to } = call.operation {
            // SAFETY: the caller's promise.
            let data = unsafe { operands(call).0.get() };
            match to == peers.rank {
                true => to_self.push_back(data.to_vec()),
                false => exchange(Lane::PointToPoint, call).send(to, data)?,
            }
        }
    }
    for call in calls {
        // SAFETY: the caller's promise.
        unsafe { exchange(Lane::Collective, call).collective(call) }?;
    }
    let unmatched = || "a transfer to the same rank needs its other half in the group".to_owned();
    for call in calls {
        if let Operation::Receive { from } | Operation::AllToAllReceive { from } = call.operation {
            // SAFETY: the caller's promise.
            let into = unsafe { operands(call).1.get_mut() };
            if from == peers.rank {
                let data = to_self.pop_front().filter(|data| data.len() == into.len());
                into.copy_from_slice(&data.ok_or_else(unmatched)?);
            } else {
                exchange(Lane::PointToPoint, call).receive(from, into)?;
            }
        }
    }
    if !to_self.is_empty() {
        return Err(unmatched());
    }
    calls.iter().try_for_each(|call| match call.operation {
        Operation::Send { to } | Operation::AllToAllSend { to } if to != peers.rank => {
            exchange(Lane::PointToPoint, call).flush(to)
        }
        _ => Ok(()),
    })
}
