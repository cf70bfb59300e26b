//! Fills, and copies on the device and to and from the host.

use crate::backend::AccessKind::{Read, Write};
use crate::engine::Queued;
use crate::{Buffer, Element, Error, Readable, Result, Stream, Writable};

impl Stream {
    /// Allocates a buffer and queues a copy of `data` into it.
    #[track_caller]
    pub fn upload<T: Element>(&self, data: &[T]) -> Result<Buffer<T>> {
        self.inner.refuse_in_capture("a copy from the host")?;
        let mut buffer = self.alloc(data.len())?;
        self.write(data, &mut buffer)?;
        Ok(buffer)
    }

    /// Queues a copy of `from`, which may be changed as soon as this returns.
    pub fn write<B: Writable>(&self, from: &[B::Element], to: &mut B) -> Result<()> {
        self.inner.refuse_in_capture("a copy from the host")?;
        check_lengths(from.len(), to.view().len())?;
        let to = to.view().access(self, Write)?;
        let (backend, deadline) = (&self.engine().backend, self.engine().settings.deadline);
        if !from.is_empty() {
            backend.upload(self.inner.raw, bytemuck::cast_slice(from), to.address(), deadline)?;
        }
        drop(to.queued(Queued::FromHost));
        Ok(())
    }

    /// Waits for this stream, at most for the `deadline` setting, and returns the contents.
    /// Fails if they may come from a collective that did not succeed.
    pub fn read<B: Readable>(&self, from: &B) -> Result<Vec<B::Element>> {
        self.inner.refuse_in_capture("a copy to the host")?;
        let from = from.view();
        let access = from.access(self, Read)?;
        let mut data = Vec::new();
        data.try_reserve_exact(from.len()).map_err(|_| {
            Error::InvalidArgument(format!("{} elements do not fit in host memory", from.len()))
        })?;
        self.inner.drain_for_read()?;
        if !from.is_empty() {
            data.resize(from.len(), bytemuck::Zeroable::zeroed());
            let (backend, deadline) = (&self.engine().backend, self.engine().settings.deadline);
            backend.download(
                self.inner.raw,
                access.address(),
                bytemuck::cast_slice_mut(&mut data),
                deadline,
            )?;
        }
        // Last, since an aborted peer can write into a registered pool at any time.
        self.engine().check_contents(from.as_slice()).map(|()| data)
    }

    /// Queues setting every element to `value`.
    pub fn fill<B: Writable>(&self, to: &mut B, value: B::Element) -> Result<()> {
        let to = to.view();
        let access = to.access(self, Write)?;
        if !to.is_empty() {
            let pattern = bytemuck::bytes_of(&value);
            self.engine().backend.fill(
                self.inner.raw,
                access.address(),
                pattern,
                to.len() as u64,
            )?;
        }
        drop(access.queued(Queued::FromHost));
        Ok(())
    }

    /// Queues a copy between buffers of the same length.
    pub fn copy<A, B>(&self, from: &A, to: &mut B) -> Result<()>
    where
        A: Readable,
        B: Writable<Element = A::Element>,
    {
        let (from, to) = (from.view(), to.view());
        check_lengths(from.len(), to.len())?;
        let (source, target) = (from.access(self, Read)?, to.access(self, Write)?);
        if !from.is_empty() {
            let backend = &self.engine().backend;
            backend.copy(self.inner.raw, source.address(), target.address(), from.bytes())?;
        }
        drop(target.queued(Queued::FromDevice));
        Ok(())
    }
}

fn check_lengths(from: usize, to: usize) -> Result<()> {
    if from == to {
        return Ok(());
    }
    Err(Error::InvalidArgument(format!("cannot copy {from} elements into {to}")))
}
