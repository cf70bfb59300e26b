//! ebbtide's modes. None of them manages memory: each only drops what it has finished with.

use ebbtide::{Buffer, Communicator, InFlight, Reduce::Sum};

use super::Strategy;
use crate::Result;
use crate::network::{Network, Piece};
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

pub(super) struct ReduceScatter(pub Communicator);

impl<T: Float> Strategy<T> for ReduceScatter {
    fn sublayer(&mut self, network: &mut Network<'_, T>, piece: Piece) -> Result<()> {
        let stream = network.stream;
        let padded = piece.rows.end.next_multiple_of(network.shard.world);
        let own = Piece { rows: network.shard.part_of(padded), ..piece };
        let partial = network.partial_sum(&Piece { rows: 0..padded, ..piece })?;
        let part = network.collective_buffer(own.rows.len())?;
        let mut part = self.0.reduce_scatter(stream, &partial, part, Sum)?.wait(stream)?;
        drop(partial);
        network.add_norm_in_place(&own, &mut part)?;
        let normed = network.normed.slice_mut(..network.shard.model.hidden * padded)?;
        self.0.all_gather(stream, &part, normed)?.wait(stream)?;
        Ok(())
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
