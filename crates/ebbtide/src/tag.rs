//! Names for a thread's allocations.

use std::cell::Cell;
use std::marker::PhantomData;

thread_local! {
    static CURRENT: Cell<&'static str> = const { Cell::new("") };
}

/// Names this thread's allocations, in snapshots and out-of-memory errors, until the result is
/// dropped.
///
/// ```
/// # let stream = ebbtide::Runtime::builder().open()?.stream()?;
/// let _tag = ebbtide::tag("kv cache");
/// let keys = stream.alloc::<ebbtide::bf16>(1 << 20)?;
/// # Ok::<(), ebbtide::Error>(())
/// ```
pub fn tag(name: &'static str) -> Tag {
    Tag { outer: CURRENT.replace(name), _this_thread: PhantomData }
}

/// The scope of a [`tag`].
#[derive(Debug)]
#[must_use = "the tag ends when this is dropped"]
pub struct Tag {
    outer: &'static str,
    _this_thread: PhantomData<*const ()>,
}

impl Drop for Tag {
    fn drop(&mut self) {
        CURRENT.set(self.outer);
    }
}

#[inline]
pub(crate) fn current() -> &'static str {
    CURRENT.get()
}
