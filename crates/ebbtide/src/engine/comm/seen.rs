//! The kinds of call made so far.
//!
//! NCCL connects peers and loads kernels when a call first needs them, and takes the memory for
//! that from the driver. It picks its protocol and its channels by size.

use crate::DType;
use crate::backend::{Call, Operation};

/// For each operation and type, the powers of two that its sizes have had.
#[derive(Default)]
pub(super) struct Seen(Vec<(Operation, DType, u128)>);

impl Seen {
    #[inline]
    pub fn has_news(&mut self, calls: &[Call]) -> bool {
        let mut news = false;
        for made in Call::as_made(calls) {
            let (call, longest) = (made[0], made.iter().map(|part| part.count).max());
            let size = 1 << longest.unwrap_or(0).leading_zeros();
            let kind = (call.operation, call.dtype);
            match self.0.iter_mut().find(|known| (known.0, known.1) == kind) {
                Some((.., sizes)) if *sizes & size != 0 => continue,
                Some((.., sizes)) => *sizes |= size,
                None => self.0.push((call.operation, call.dtype, size)),
            }
            news = true;
        }
        news
    }
}
