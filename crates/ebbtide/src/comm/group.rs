//! Collecting calls: their sizes are checked and their operands listed before anything is queued.

use std::fmt;

use crate::backend::AccessKind::{Read, Write};
use crate::backend::{Call, Operation};
use crate::engine::Operand;
use crate::{Communicator, Element, Error, Readable, Reduce, Result, View, Writable};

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
        for view in input.iter().chain(&output) {
            self.comm.runtime().engine.check_owns(view.home().engine(), "buffer")?;
        }
        let reads_output = match operation {
            Operation::Broadcast { root } => root == self.comm.rank(),
            _ => input.is_none() && !operation.is_point_to_point(),
        };
        self.operands.extend(input.map(|view| view.operand(Read)));
        self.operands.extend(output.map(|view| match reads_output {
            true => Operand { kind: Write, ..view.operand(Read) },
            false => view.operand(Write),
        }));
        let output = output.map_or(0, |view| view.address());
        let in_place = if operation.is_point_to_point() { 0 } else { output };
        let input = input.map_or(in_place, |view| view.address());
        self.push(Call { operation, dtype: T::DTYPE, count, input, output });
        Ok(())
    }

    pub(super) fn push(&mut self, mut call: Call) {
        // Before 2.29.7, NCCL's average over one rank leaves out the last elements.
        if let Operation::AllReduce(how) | Operation::ReduceScatter(how) = &mut call.operation
            && *how == Reduce::Average
            && self.comm.world() == 1
        {
            *how = Reduce::Sum;
        }
        self.calls.push(call);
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
