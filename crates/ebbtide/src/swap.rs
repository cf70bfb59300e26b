//! Copies that the host does not wait for: to and from pinned memory, and of scattered blocks.

use ebbtide_core::Slice;

use crate::access::{Blocks, Operands};
use crate::backend::AccessKind::{self, Read, Write};
use crate::backend::Move;
use crate::engine::{Engine, Operand};
use crate::{Access, Error, Fence, HostBuffer, Readable, Result, Stream, Writable};

#[derive(Clone, Copy, PartialEq, Eq)]
enum Way {
    ToHost,
    FromHost,
    OnDevice,
}

impl Stream {
    /// Queues a copy of `from` into a host buffer, from its element `at` on.
    pub fn download<B: Readable>(
        &self,
        from: &B,
        to: &mut HostBuffer<B::Element>,
        at: usize,
    ) -> Result<Fence> {
        let from = from.view();
        let copy = (from.as_slice(), to.slice(at..at.saturating_add(from.len()))?);
        self.copy_all(Way::ToHost, [from.home().engine(), &to.block.engine], &[copy])?;
        self.fence()
    }

    /// Queues a copy of a host buffer's elements from `at` on, as many as fill `to`.
    pub fn upload_from<B: Writable>(
        &self,
        from: &HostBuffer<B::Element>,
        at: usize,
        to: &mut B,
    ) -> Result<()> {
        let to = to.view();
        let copy = (from.slice(at..at.saturating_add(to.len()))?, to.as_slice());
        self.copy_all(Way::FromHost, [&from.block.engine, to.home().engine()], &[copy])
    }

    /// Queues copies of blocks of `block_len` elements to the host. Each pair is a block of `from`
    /// and the block of `to` that it replaces.
    pub fn download_blocks<B: Readable>(
        &self,
        from: &B,
        to: &mut HostBuffer<B::Element>,
        block_len: usize,
        pairs: &[(usize, usize)],
    ) -> Result<Fence> {
        let from = from.view();
        let copies = runs::<B::Element>([from.as_slice(), to.slice(..)?], block_len, pairs)?;
        self.copy_all(Way::ToHost, [from.home().engine(), &to.block.engine], &copies)?;
        self.fence()
    }

    /// As [`Stream::download_blocks`], to the device.
    pub fn upload_blocks<B: Writable>(
        &self,
        from: &HostBuffer<B::Element>,
        to: &mut B,
        block_len: usize,
        pairs: &[(usize, usize)],
    ) -> Result<()> {
        let to = to.view();
        let copies = runs::<B::Element>([from.slice(..)?, to.as_slice()], block_len, pairs)?;
        self.copy_all(Way::FromHost, [&from.block.engine, to.home().engine()], &copies)
    }

    /// As [`Stream::download_blocks`], within one buffer. No block may be both read and replaced.
    pub fn copy_blocks<B: Writable>(
        &self,
        within: &mut B,
        block_len: usize,
        pairs: &[(usize, usize)],
    ) -> Result<()> {
        let mut sources: Vec<_> = pairs.iter().map(|pair| pair.0).collect();
        sources.sort_unstable();
        if let Some((_, both)) = pairs.iter().find(|pair| sources.binary_search(&pair.1).is_ok()) {
            return Err(Error::InvalidArgument(format!("block {both} is both read and replaced")));
        }
        let within = within.view();
        let copies = runs::<B::Element>([within.as_slice(); 2], block_len, pairs)?;
        self.copy_all(Way::OnDevice, [within.home().engine(); 2], &copies)
    }

    /// The caller holds the borrows that the copies need.
    fn copy_all(&self, way: Way, owners: [&Engine; 2], copies: &[(Slice, Slice)]) -> Result<()> {
        let (engine, stream) = (self.engine(), self.inner.raw);
        owners.into_iter().try_for_each(|owner| engine.check_owns(owner, "buffer"))?;
        if way != Way::OnDevice {
            // A launch takes no borrow, so the host could be using the bytes.
            self.inner.refuse_in_capture("a copy to or from the host")?;
        }
        let mut operands = side_by_side(copies.iter().map(|copy| copy.0), Read);
        operands.append(&mut side_by_side(copies.iter().map(|copy| copy.1), Write));
        let access = Access::begin(self, 0, Operands::Several(operands))?;
        let moves = copies.iter().filter(|(from, _)| from.start < from.end).map(|(from, to)| {
            Move { from: from.start, to: to.start, bytes: from.end - from.start }
        });
        let moves: Vec<_> = moves.collect();
        match way {
            _ if moves.is_empty() => Ok(()),
            Way::ToHost => engine.backend.copy_to_host(stream, &moves),
            Way::FromHost => engine.backend.copy_from_host(stream, &moves),
            Way::OnDevice => moves.iter().try_for_each(|&Move { from, to, bytes }| {
                engine.backend.copy(stream, from, to, bytes)
            }),
        }?;
        access.copied(copies);
        Ok(())
    }
}

/// The fewest operands that cover slices of one buffer. The host's are often all adjacent.
fn side_by_side(slices: impl Iterator<Item = Slice>, kind: AccessKind) -> Vec<Operand> {
    let mut slices: Vec<_> = slices.collect();
    slices.sort_unstable_by_key(|slice| slice.start);
    let runs = slices.chunk_by(|below, above| below.end == above.start);
    runs.map(|run| Operand::new(Slice { end: run[run.len() - 1].end, ..run[0] }, kind)).collect()
}

/// The fewest copies that move these blocks.
fn runs<T>(
    buffers: [Slice; 2],
    block_len: usize,
    pairs: &[(usize, usize)],
) -> Result<Vec<(Slice, Slice)>> {
    let mut pairs = pairs.to_vec();
    pairs.sort_unstable_by_key(|pair| pair.1);
    if let Some(twice) = pairs.windows(2).find(|two| two[0].1 == two[1].1) {
        return Err(Error::InvalidArgument(format!("block {} is replaced twice", twice[0].1)));
    }
    let [from, to] = buffers.map(|all| Blocks::of::<T>(all, block_len));
    let runs = pairs.chunk_by(|a, b| a.0.checked_add(1) == Some(b.0) && a.1 + 1 == b.1);
    let ends = runs.map(|run| (run[0], run[run.len() - 1]));
    ends.map(|(first, last)| Ok((from.run(first.0, last.0)?, to.run(first.1, last.1)?))).collect()
}
