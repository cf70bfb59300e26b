//! Small messages between ranks, apart from the communicator: they are needed before it exists,
//! and on the sim backend it carries no bytes.

use std::time::Duration;

use ebbtide::{CommId, Communicator, Runtime};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::Error;

/// The largest message that one rank may send.
pub(crate) const MAX_MESSAGE_BYTES: usize = 16 << 20;

pub(crate) trait Exchange: Send + Sync {
    fn rank(&self) -> usize;
    fn world(&self) -> usize;

    /// Every rank's message, in rank order.
    fn all_gather(&self, message: &[u8], patience: Duration) -> Result<Vec<Vec<u8>>, Error>;

    /// A communicator of all the ranks.
    fn join(&self, runtime: &Runtime, patience: Duration) -> Result<Communicator, Error> {
        join_by_id(self, runtime, patience)
    }
}

pub(crate) fn join_by_id(
    exchange: &(impl Exchange + ?Sized),
    runtime: &Runtime,
    patience: Duration,
) -> Result<Communicator, Error> {
    let offer = match exchange.rank() {
        0 => CommId::new(runtime)?.to_bytes().to_vec(),
        _ => Vec::new(),
    };
    let id = exchange.all_gather(&offer, patience)?.swap_remove(0);
    let id = id.try_into().map_err(|_| Error::Exchange("rank 0 sent no communicator id".into()))?;
    Ok(Communicator::join(runtime, CommId::from_bytes(id), exchange.rank(), exchange.world())?)
}

pub(crate) fn gather<T: Serialize + DeserializeOwned>(
    exchange: &dyn Exchange,
    value: &T,
    patience: Duration,
) -> Result<Vec<T>, Error> {
    let garbled = |error: serde_json::Error| Error::Exchange(error.to_string());
    let message = serde_json::to_vec(value).map_err(garbled)?;
    if message.len() > MAX_MESSAGE_BYTES {
        let bytes = message.len();
        return Err(Error::Usage(format!(
            "a message of {bytes} bytes is over the limit of {MAX_MESSAGE_BYTES}"
        )));
    }
    let messages = exchange.all_gather(&message, patience)?;
    messages.iter().map(|message| serde_json::from_slice(message).map_err(garbled)).collect()
}

pub(crate) fn late(patience: Duration) -> Error {
    Error::Exchange(format!("a rank did not answer within {patience:?}"))
}
