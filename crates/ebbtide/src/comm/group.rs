//! Collecting calls: their sizes are checked and their buffers ordered before anything is queued.

use std::fmt;

use crate::backend::AccessKind::{Read, Write};
use crate::backend::{Call, Operation};
use crate::{
    Access, Communicator, Element, Error, Readable, Reduce, Result, Stream, View, Writable,
};

/// Calls that are queued together. See [`Communicator::group`], whose
/// methods of the same names these match.
pub struct Group<'a> {
    pub(super) stream: &'a Stream,
    pub(super) comm: &'a Communicator,
    pub(super) calls: Vec<Call>,
    pub(super) accesses: Vec<Access<'a>>,
}

impl<'a> Group<'a> {
    /// Adds an all-reduce in place.
    pub fn all_reduce(&mut self, data: &'a mut impl Writable, reduce: Reduce) -> Result<()> {
        let data = Readable::view(data);
        data.check_producer()?;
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
        if root == self.comm.rank() {
            data.check_producer()?;
        }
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
        let read = input.map(|view| view.access(self.stream, Read)).transpose()?;
        let written = output.map(|view| view.access(self.stream, Write)).transpose()?;
        let output = written.as_ref().map_or(0, Access::address);
        let in_place = if operation.is_point_to_point() { 0 } else { output };
        let input = read.as_ref().map_or(in_place, Access::address);
        self.accesses.extend(read.into_iter().chain(written));
        self.calls.push(Call { operation, dtype: T::DTYPE, count, input, output });
        Ok(())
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
