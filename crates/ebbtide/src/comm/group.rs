//! Collecting calls: their sizes are checked and their operands listed before anything is queued.

use std::fmt;

use crate::backend::AccessKind::{Read, Write};
use crate::backend::{Call, Operation};
use crate::engine::Operand;
use crate::{Communicator, DType, Element, Error, Readable, Reduce, Result, View, Writable};

/// Calls that are queued together. See [`Communicator::group`], whose
/// methods of the same names these match.
pub struct Group<'a> {
    pub(super) comm: &'a Communicator,
    pub(super) calls: Vec<Call>,
    /// Their buffers stay borrowed for `'a`.
    pub(super) operands: Vec<Operand>,
}

impl<'a> Group<'a> {
    /// Adds an all-reduce in place.
    pub fn all_reduce(&mut self, data: &'a mut impl Writable, reduce: Reduce) -> Result<()> {
        let data = Readable::view(data);
        self.add(Operation::AllReduce(reduce), data.len(), None, Some(data))
    }

    /// Adds an all-reduce out of place.
    pub fn all_reduce_into<T: Element>(
        &mut self,
        input: &'a impl Readable<Element = T>,
        output: &'a mut impl Writable<Element = T>,
        reduce: Reduce,
    ) -> Result<()> {
        let (input, output) = (input.view(), Readable::view(output));
        if input.len() != output.len() {
            let (input, output) = (input.len(), output.len());
            let message =
                format!("all-reduce: the input has {input} elements but the output {output}");
            return Err(Error::InvalidArgument(message));
        }
        self.add(Operation::AllReduce(reduce), input.len(), Some(input), Some(output))
    }

    /// Adds a reduce-scatter.
    pub fn reduce_scatter<T: Element>(
        &mut self,
        input: &'a impl Readable<Element = T>,
        output: &'a mut impl Writable<Element = T>,
        reduce: Reduce,
    ) -> Result<()> {
        let (input, output) = (input.view(), Readable::view(output));
        self.check_parts("reduce-scatter", ("input", input.len()), ("output", output.len()))?;
        self.add(Operation::ReduceScatter(reduce), output.len(), Some(input), Some(output))
    }

    /// Adds an all-gather.
    pub fn all_gather<T: Element>(
        &mut self,
        input: &'a impl Readable<Element = T>,
        output: &'a mut impl Writable<Element = T>,
    ) -> Result<()> {
        let (input, output) = (input.view(), Readable::view(output));
        self.check_parts("all-gather", ("output", output.len()), ("input", input.len()))?;
        self.add(Operation::AllGather, input.len(), Some(input), Some(output))
    }

    /// Adds an all-to-all.
    pub fn all_to_all<T: Element>(
        &mut self,
        input: &'a impl Readable<Element = T>,
        send_counts: &[usize],
        output: &'a mut impl Writable<Element = T>,
        receive_counts: &[usize],
    ) -> Result<()> {
        let (input, output) = (input.view(), Readable::view(output));
        self.check_counts(("send", send_counts), ("input", input.len()))?;
        self.check_counts(("receive", receive_counts), ("output", output.len()))?;
        let rank = self.comm.rank();
        let (sent, expected) = (send_counts[rank], receive_counts[rank]);
        if sent != expected {
            return Err(Error::InvalidArgument(format!(
                "all-to-all: rank {rank} sends itself {sent} elements but expects {expected}"
            )));
        }
        self.check_owner(input).and(self.check_owner(output))?;
        let (mut source, mut target) = (input.address(), output.address());
        for (peer, (&sent, &received)) in send_counts.iter().zip(receive_counts).enumerate() {
            self.push(Operation::AllToAllSend { to: peer }, T::DTYPE, sent, [source, 0])?;
            self.push(Operation::AllToAllReceive { from: peer }, T::DTYPE, received, [0, target])?;
            source += (sent * size_of::<T>()) as u64;
            target += (received * size_of::<T>()) as u64;
        }
        self.operands.extend([input.operand(Read), output.operand(Write)]);
        Ok(())
    }

    /// Adds a broadcast.
    pub fn broadcast(&mut self, data: &'a mut impl Writable, root: usize) -> Result<()> {
        self.check_rank("broadcast", root)?;
        let data = Readable::view(data);
        self.add(Operation::Broadcast { root }, data.len(), None, Some(data))
    }

    /// Adds a send.
    pub fn send(&mut self, data: &'a impl Readable, to: usize) -> Result<()> {
        self.check_rank("send", to)?;
        self.add(Operation::Send { to }, data.view().len(), Some(data.view()), None)
    }

    /// Adds a receive.
    pub fn receive(&mut self, data: &'a mut impl Writable, from: usize) -> Result<()> {
        self.check_rank("receive", from)?;
        let data = Readable::view(data);
        self.add(Operation::Receive { from }, data.len(), None, Some(data))
    }

    /// With no input, all but a receive work in place.
    fn add<T: Element>(
        &mut self,
        operation: Operation,
        count: usize,
        input: Option<View<'a, T>>,
        output: Option<View<'a, T>>,
    ) -> Result<()> {
        input.iter().chain(&output).try_for_each(|&view| self.check_owner(view))?;
        let target = output.map_or(0, |view| view.address());
        let in_place = if operation.is_point_to_point() { 0 } else { target };
        let source = input.map_or(in_place, |view| view.address());
        self.push(operation, T::DTYPE, count, [source, target])?;
        let reads_output = match operation {
            Operation::Broadcast { root } => root == self.comm.rank(),
            _ => input.is_none() && !operation.is_point_to_point(),
        };
        self.operands.extend(input.map(|view| view.operand(Read)));
        self.operands.extend(output.map(|view| match reads_output {
            true => Operand { kind: Write, ..view.operand(Read) },
            false => view.operand(Write),
        }));
        Ok(())
    }

    /// Only a reduction can be refused.
    pub(super) fn push(
        &mut self,
        mut operation: Operation,
        dtype: DType,
        count: usize,
        [input, output]: [u64; 2],
    ) -> Result<()> {
        let name = operation.name();
        if let Operation::AllReduce(how) | Operation::ReduceScatter(how) = &mut operation {
            if let Some(why) = how.obstacle(dtype) {
                return Err(Error::Unsupported(format!("{name} of {}: {why}", dtype.name())));
            }
            if dtype.is_fp8() {
                self.comm.member.watchdog.link.check_reduces_fp8()?;
            }
            // Before 2.29.7, NCCL's average over one rank leaves out the last elements.
            if *how == Reduce::Average && self.comm.world() == 1 {
                *how = Reduce::Sum;
            }
        }
        let deadline = self.comm.deadline;
        self.calls.push(Call { operation, dtype, count, input, output, deadline });
        Ok(())
    }

    fn check_owner<T: Element>(&self, view: View<'_, T>) -> Result<()> {
        self.comm.runtime().engine.check_owns(view.home().engine(), "buffer")
    }

    fn check_counts(&self, (kind, counts): (&str, &[usize]), whole: (&str, usize)) -> Result<()> {
        let (world, total) = (self.comm.world(), counts.iter().map(|&n| n as u128).sum::<u128>());
        let problem = if counts.len() != world {
            format!("there are {} {kind} counts for {world} ranks", counts.len())
        } else if total != whole.1 as u128 {
            format!(
                "the {kind} counts add up to {total}, but the {} has {} elements",
                whole.0, whole.1
            )
        } else {
            return Ok(());
        };
        Err(Error::InvalidArgument(format!("all-to-all: {problem}")))
    }

    fn check_parts(&self, name: &str, whole: (&str, usize), part: (&str, usize)) -> Result<()> {
        if part.1.checked_mul(self.comm.world()) == Some(whole.1) {
            return Ok(());
        }
        Err(Error::InvalidArgument(format!(
            "{name}: the {} has {} elements, which is not {} ranks times the {}'s {}",
            whole.0,
            whole.1,
            self.comm.world(),
            part.0,
            part.1
        )))
    }

    fn check_rank(&self, name: &str, rank: usize) -> Result<()> {
        if rank < self.comm.world() {
            return Ok(());
        }
        Err(Error::InvalidArgument(format!(
            "{name}: there is no rank {rank} in a world of {}",
            self.comm.world()
        )))
    }
}

impl fmt::Debug for Group<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Group").field("calls", &self.calls.len()).finish_non_exhaustive()
    }
}
