//! ebbtide's modes. None of them manages memory: each only drops what it has finished with.

use ebbtide::{Buffer, Communicator, InFlight, Pool, Reduce::Sum};

use super::Strategy;
use crate::Result;
use crate::network::{Network, Piece};
use crate::routing::Dispatch;
use crate::values::Float;

pub(super) struct Inplace(pub Communicator);

impl<T: Float> Strategy<T> for Inplace {
    fn sublayer(&mut self, network: &mut Network<'_, T>, piece: Piece) -> Result<()> {
        let stream = network.stream;
        let partial = network.partial_sum(&piece)?;
        let sum = self.0.all_reduce(stream, partial, Sum)?.wait(stream)?;
        network.add_norm(&piece, &sum)
    }
}

pub(super) struct OutOfPlace(pub Communicator);

impl<T: Float> Strategy<T> for OutOfPlace {
    fn sublayer(&mut self, network: &mut Network<'_, T>, piece: Piece) -> Result<()> {
        let stream = network.stream;
        let partial = network.partial_sum(&piece)?;
        let sum = network.collective_buffer(piece.rows.len())?;
        let sum = self.0.all_reduce_into(stream, &partial, sum, Sum)?.wait(stream)?;
        network.add_norm(&piece, &sum)
    }
}

pub(super) struct Overlap<T: Float> {
    comm: Communicator,
    in_flight: Option<(Piece, InFlight<Buffer<T>>)>,
}

impl<T: Float> Overlap<T> {
    const CHUNKS: usize = 8;
    /// Chunks are whole tiles of a GEMM, and a decode step is not cut up at all.
    const TILE_ROWS: usize = 16;

    pub fn new(comm: Communicator) -> Self {
        Self { comm, in_flight: None }
    }
}

impl<T: Float> Strategy<T> for Overlap<T> {
    /// The pipeline runs on from one sublayer into the next, since a chunk needs only its own rows.
    fn sublayer(&mut self, network: &mut Network<'_, T>, whole: Piece) -> Result<()> {
        let tokens = whole.rows.end;
        let chunk_rows = tokens.div_ceil(Self::CHUNKS).next_multiple_of(Self::TILE_ROWS);
        if chunk_rows >= tokens {
            // The only chunk needs the one in flight.
            self.finish(network)?;
        }
        for first in (0..tokens).step_by(chunk_rows) {
            let chunk = Piece { rows: first..tokens.min(first + chunk_rows), ..whole };
            let partial = network.partial_sum(&chunk)?;
            let reducing = self.comm.all_reduce(network.stream, partial, Sum)?;
            self.finish(network)?;
            self.in_flight = Some((chunk, reducing));
        }
        Ok(())
    }

    fn finish(&mut self, network: &mut Network<'_, T>) -> Result<()> {
        let Some((chunk, reducing)) = self.in_flight.take() else {
            return Ok(());
        };
        network.add_norm(&chunk, &reducing.wait(network.stream)?)
    }
}

/// Each rank completes its own tokens. Where experts are whole on their ranks, the tokens go there.
pub(super) struct SequenceParallel(pub Communicator);

impl<T: Float> Strategy<T> for SequenceParallel {
    fn sublayer(&mut self, network: &mut Network<'_, T>, piece: Piece) -> Result<()> {
        let (stream, shard) = (network.stream, network.shard);
        let all = Piece { rows: 0..piece.rows.end.next_multiple_of(shard.world), ..piece };
        let own = Piece { rows: shard.part_of(all.rows.end), ..piece };
        let mut part = match network.routing(piece.sublayer) {
            None => self.scattered_sum(network, &all)?,
            Some(routing) => {
                let has_shared = network.has_partial_sum(piece.sublayer);
                let shared = has_shared.then(|| self.scattered_sum(network, &all)).transpose()?;
                let dispatch = routing.dispatch(shard.rank, shard.world, own.rows.len());
                let results = self.visit_experts(network, &own, &dispatch)?;
                network.combine(&own, &dispatch, &results, shared)?
            }
        };
        network.add_norm_in_place(&own, &mut part)?;
        let normed = network.normed.slice_mut(..shard.model.hidden * all.rows.end)?;
        self.0.all_gather(stream, &part, normed)?.wait(stream)?;
        Ok(())
    }
}

impl SequenceParallel {
    fn scattered_sum<T: Float>(
        &self,
        network: &mut Network<'_, T>,
        all: &Piece,
    ) -> Result<Buffer<T>> {
        let (stream, partial) = (network.stream, network.partial_sum(all)?);
        let part = network.collective_buffer(all.rows.len() / network.shard.world)?;
        Ok(self.0.reduce_scatter(stream, &partial, part, Sum)?.wait(stream)?)
    }

    fn visit_experts<T: Float>(
        &self,
        network: &mut Network<'_, T>,
        own: &Piece,
        dispatch: &Dispatch,
    ) -> Result<Buffer<T>> {
        let exchange = |network: &Network<'_, T>, input: Buffer<T>, rows: [&[usize]; 2]| {
            let (stream, output) = (network.stream, network.routed_buffer(rows[1])?);
            let [sends, receives] =
                rows.map(|rows| Vec::from_iter(rows.iter().map(|&rows| network.elements(rows))));
            Ok::<_, crate::Error>(
                self.0.all_to_all(stream, &input, &sends, output, &receives)?.wait(stream)?,
            )
        };
        let Dispatch { sends, receives, .. } = dispatch;
        let mut arrived = exchange(network, network.pack(own, dispatch)?, [sends, receives])?;
        network.run_experts(own, dispatch, &mut arrived)?;
        exchange(network, arrived, [receives, sends])
    }
}

/// The one mode that keeps its buffer: a graph would hold every one that a pass took from the pool.
pub(super) struct Window<T> {
    comm: Communicator,
    buffer: Buffer<T>,
}

impl<T: Float> Window<T> {
    pub fn new(comm: Communicator, network: &Network<'_, T>, pool: &Pool) -> Result<Self> {
        let _tag = ebbtide::tag("all-reduce buffer");
        Ok(Self { comm, buffer: pool.alloc(network.stream, network.normed.len())? })
    }
}

impl<T: Float> Strategy<T> for Window<T> {
    fn sublayer(&mut self, network: &mut Network<'_, T>, piece: Piece) -> Result<()> {
        let stream = network.stream;
        let mut partial = self.buffer.slice_mut(..network.elements(piece.rows.len()))?;
        network.partial_sum_into(&piece, &mut partial)?;
        let sum = self.comm.all_reduce(stream, partial, Sum)?.wait(stream)?;
        network.add_norm(&piece, &sum)
    }
}

pub(super) struct Detached(pub Communicator);

impl<T: Float> Strategy<T> for Detached {
    /// Goes on with the rank's own term. If an abandoned all-reduce wrote into a buffer that had
    /// been handed out again, the result would not be that of this rank's weights alone.
    fn sublayer(&mut self, network: &mut Network<'_, T>, piece: Piece) -> Result<()> {
        let partial = network.partial_sum(&piece)?;
        network.add_norm(&piece, &partial)?;
        drop(self.0.all_reduce(network.stream, partial, Sum)?);
        Ok(())
    }
}
