//! Typed device memory, and views of it. Uses are tracked by range, whichever view made them.

use std::fmt;
use std::marker::PhantomData;
use std::ops::{Bound, Range, RangeBounds};

use crate::backend::AccessKind;
use crate::engine::Storage;
use crate::{Access, Element, Error, Refused, Result, Stream};

/// Device memory for a number of elements.
///
/// Dropping it is safe at any time and on any thread, and waits for nothing: the memory goes only
/// to a stream that is ordered after all its uses.
///
/// ```
/// # let stream = ebbtide::Runtime::builder().open()?.stream()?;
/// let mut x = stream.upload(&[1u32, 2, 3, 4])?;
/// stream.fill(&mut x.slice_mut(2..)?, 0)?;
/// assert_eq!(stream.read(&x)?, [1, 2, 0, 0]);
/// assert_eq!(x.cast::<u8>()?.len(), 16);
/// # Ok::<(), ebbtide::Error>(())
/// ```
pub struct Buffer<T> {
    storage: Storage,
    address: u64,
    len: usize,
    _element: PhantomData<T>,
}

/// Device addresses for a number of elements, with memory only where they are committed.
///
/// It never moves, so graphs and block tables stay valid as it grows and shrinks. Its pages count
/// against the runtime's limit like any others. Using a range that is not committed is an error.
///
/// ```
/// # let stream = ebbtide::Runtime::builder().open()?.stream()?;
/// let mut cache = stream.growable::<u16>(1 << 30)?;
/// cache.commit(..4096)?;
/// stream.fill(&mut cache.slice_mut(..4096)?, 7)?;
/// assert!(stream.read(&cache.slice(..4097)?).is_err());
/// assert_eq!(cache.held_bytes(), cache.page_bytes());
/// cache.release(..)?;
/// # Ok::<(), ebbtide::Error>(())
/// ```
pub struct GrowableBuffer<T>(pub(crate) Buffer<T>);

/// A shared part of a [`Buffer`].
#[derive(Clone, Copy)]
pub struct View<'a, T> {
    pub(crate) storage: &'a Storage,
    address: u64,
    len: usize,
    _element: PhantomData<T>,
}

/// An exclusive part of a [`Buffer`].
pub struct ViewMut<'a, T>(View<'a, T>);

mod sealed {
    pub trait Sealed {}
}

/// A [`Buffer`], a view, or a reference to either.
pub trait Readable: sealed::Sealed {
    /// The type of its elements.
    type Element: Element;

    /// All of it, shared.
    fn view(&self) -> View<'_, Self::Element>;
}

/// A [`Buffer`], a [`ViewMut`], or an exclusive reference to either.
pub trait Writable: Readable {
    /// All of it, exclusive.
    fn view_mut(&mut self) -> ViewMut<'_, Self::Element> {
        ViewMut(self.view())
    }
}

impl<T: Element> Buffer<T> {
    #[inline]
    pub(crate) fn new((storage, address): (Storage, u64), len: usize) -> Self {
        Self { storage, address, len, _element: PhantomData }
    }

    /// The stream that allocated it.
    pub fn stream(&self) -> &Stream {
        self.view().home()
    }

    /// Counts the buffer as in use on `stream` until it is dropped, as PyTorch's method of this
    /// name does, and orders nothing. It is for work that is queued with the bare address;
    /// [`Buffer::read_on`] and [`Buffer::write_on`] let the memory be reused sooner.
    pub fn record_stream(&self, stream: &Stream) -> Result<()> {
        stream.engine().check_owns(self.stream().engine(), "buffer")?;
        self.storage.keep_until_drop(self.view().as_slice(), &stream.inner)
    }

    /// Names its allocation in snapshots and errors, for example after the request that it serves.
    /// Unlike a [`tag`](crate::tag), this belongs to no thread.
    pub fn set_label(&self, label: impl Into<String>) {
        self.stream().engine().set_label(self.storage.block, label.into());
    }

    /// Cuts it into buffers of these lengths, which must add up to its own. Each can move to another
    /// thread, and the memory is freed with the last of them.
    pub fn into_parts(self, lens: &[usize]) -> Result<Vec<Self>, Refused<Self>> {
        let total: u128 = lens.iter().map(|&len| len as u128).sum();
        if total != self.len as u128 {
            let message = format!("parts of {total} elements in all do not make up {}", self.len);
            return Err(Refused { error: Error::InvalidArgument(message), buffer: self });
        }
        let ranges = lens.iter().scan(self.address, |next, &len| {
            let start = *next;
            *next += (len * size_of::<T>()) as u64;
            Some(start..*next)
        });
        let parts = self.storage.cut(ranges.clone()).into_iter().zip(ranges).zip(lens);
        Ok(parts.map(|((part, range), &len)| Self::new((part, range.start), len)).collect())
    }

    /// The same bytes as a buffer of another element type.
    pub fn into_cast<U: Element>(self) -> Result<Buffer<U>, Refused<Self>> {
        match self.cast::<U>().map(|view| view.len()) {
            Ok(len) => Ok(Buffer::new((self.storage, self.address), len)),
            Err(error) => Err(Refused { error, buffer: self }),
        }
    }
}

impl<'a, T: Element> ViewMut<'a, T> {
    /// As [`ViewMut::split_at_mut`], for as long as the view itself could have lasted.
    pub fn split_at(self, middle: usize) -> Result<(Self, Self)> {
        Ok((Self(self.0.part(..middle)?), Self(self.0.part(middle..)?)))
    }
}

impl<'a, T: Element> View<'a, T> {
    /// The stream that allocated the buffer.
    pub(crate) fn home(self) -> &'a Stream {
        Stream::wrap(self.storage.stream())
    }

    pub(crate) fn bytes(&self) -> u64 {
        (self.len * size_of::<T>()) as u64
    }

    fn part(self, range: impl RangeBounds<usize>) -> Result<Self> {
        let Range { start, end } = within(range, self.len)?;
        let address = self.address + (start * size_of::<T>()) as u64;
        Ok(Self { address, len: end - start, ..self })
    }

    fn retyped<U: Element>(self) -> Result<View<'a, U>> {
        let (bytes, size) = (self.bytes(), size_of::<U>() as u64);
        if !(bytes | self.address).is_multiple_of(size) {
            return Err(Error::InvalidArgument(format!(
                "{bytes} bytes at {:#x} are not whole, aligned {} elements",
                self.address,
                U::DTYPE.name()
            )));
        }
        let (storage, address, len) = (self.storage, self.address, (bytes / size) as usize);
        Ok(View { storage, address, len, _element: PhantomData })
    }
}

/// The elements that a range names among `len`.
pub(crate) fn within(range: impl RangeBounds<usize>, len: usize) -> Result<Range<usize>> {
    let start = match range.start_bound() {
        Bound::Included(&start) => start,
        Bound::Excluded(&start) => start.saturating_add(1),
        Bound::Unbounded => 0,
    };
    let end = match range.end_bound() {
        Bound::Included(&end) => end.saturating_add(1),
        Bound::Excluded(&end) => end,
        Bound::Unbounded => len,
    };
    if start > end || end > len {
        let message = format!("range {start}..{end} does not lie in {len} elements");
        return Err(Error::InvalidArgument(message));
    }
    Ok(start..end)
}

/// `$borrow` is how long a part of the type may last.
macro_rules! readable {
    ($type:ty, $name:literal, $borrow:lifetime, |$this:ident| $view:expr) => {
        impl<'a, T: Element> $type {
            #[inline]
            fn whole<'b>(&'b self) -> View<$borrow, T> {
                let $this = self;
                $view
            }

            /// The number of elements.
            #[inline]
            pub fn len(&self) -> usize {
                self.whole().len
            }

            /// Whether it has no elements.
            pub fn is_empty(&self) -> bool {
                self.len() == 0
            }

            /// The device address. Work queued with it is safe without tracking only on the
            /// stream that allocated the buffer, and only outside a graph capture.
            #[inline]
            pub fn address(&self) -> u64 {
                self.whole().address
            }

            /// A range of the elements.
            pub fn slice<'b>(&'b self, range: impl RangeBounds<usize>) -> Result<View<$borrow, T>> {
                self.whole().part(range)
            }

            /// The same bytes as another element type.
            pub fn cast<'b, U: Element>(&'b self) -> Result<View<$borrow, U>> {
                self.whole().retyped()
            }

            /// Orders `stream` after the last write, and tracks a read by the work that is queued
            /// there while the guard lives.
            pub fn read_on<'b: 'c, 'c>(&'b self, stream: &'c Stream) -> Result<Access<'c>> {
                self.whole().announced(stream, AccessKind::Read)
            }
        }

        impl<'a, T: Element> sealed::Sealed for $type {}

        impl<'a, T: Element> Readable for $type {
            type Element = T;

            #[inline]
            fn view(&self) -> View<'_, T> {
                self.whole()
            }
        }

        impl<'a, T: Element> fmt::Debug for $type {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                write!(
                    f,
                    "{}([{}; {}] at {:#x})",
                    $name,
                    T::DTYPE.name(),
                    self.len(),
                    self.address()
                )
            }
        }
    };
}

macro_rules! writable {
    ($type:ty) => {
        impl<T: Element> $type {
            /// A range of the elements, to write to.
            pub fn slice_mut(&mut self, range: impl RangeBounds<usize>) -> Result<ViewMut<'_, T>> {
                self.whole().part(range).map(ViewMut)
            }

            /// The same bytes as another element type, to write to.
            pub fn cast_mut<U: Element>(&mut self) -> Result<ViewMut<'_, U>> {
                self.whole().retyped().map(ViewMut)
            }

            /// The elements before `middle`, and the rest, to write to.
            pub fn split_at_mut(
                &mut self,
                middle: usize,
            ) -> Result<(ViewMut<'_, T>, ViewMut<'_, T>)> {
                ViewMut(self.whole()).split_at(middle)
            }

            /// Runs of `len` elements to write to, of which the last may be shorter.
            pub fn chunks_mut(
                &mut self,
                len: usize,
            ) -> Result<impl Iterator<Item = ViewMut<'_, T>>> {
                if len == 0 {
                    return Err(Error::InvalidArgument("a chunk's length is zero".into()));
                }
                let whole = self.whole();
                let chunk =
                    move |start: usize| whole.part(start..start.saturating_add(len).min(whole.len));
                Ok((0..whole.len).step_by(len).flat_map(chunk).map(ViewMut))
            }

            /// One guard for a kernel that follows a block table: it reads the blocks `read`, and
            /// updates the blocks `updated` in place. Each has `block_len` elements.
            ///
            /// `stream` is ordered after conflicting uses of those blocks alone. It fails if one of
            /// them holds the result of a collective that did not succeed.
            pub fn blocks_on<'b>(
                &'b mut self,
                stream: &'b Stream,
                block_len: usize,
                read: &[usize],
                updated: &[usize],
            ) -> Result<Access<'b>> {
                self.whole().blocks_on(stream, block_len, [read, updated])
            }

            /// Orders `stream` after every earlier use, and tracks a write by the work that is
            /// queued there while the guard lives. That work counts as replacing all of it, the
            /// result of a failed collective included.
            pub fn write_on<'b>(&'b mut self, stream: &'b Stream) -> Result<Access<'b>> {
                self.whole().announced(stream, AccessKind::Write)
            }
        }

        impl<T: Element> Writable for $type {}
    };
}

readable!(Buffer<T>, "Buffer", 'b, |this| View {
    storage: &this.storage,
    address: this.address,
    len: this.len,
    _element: PhantomData
});
readable!(View<'a, T>, "View", 'a, |this| *this);
readable!(ViewMut<'a, T>, "ViewMut", 'b, |this| this.0);
readable!(GrowableBuffer<T>, "GrowableBuffer", 'b, |this| this.0.whole());
writable!(Buffer<T>);
writable!(GrowableBuffer<T>);
writable!(ViewMut<'_, T>);

impl<B: Readable> sealed::Sealed for &B {}
impl<B: Readable> sealed::Sealed for &mut B {}

impl<B: Readable> Readable for &B {
    type Element = B::Element;

    fn view(&self) -> View<'_, B::Element> {
        B::view(self)
    }
}

impl<B: Readable> Readable for &mut B {
    type Element = B::Element;

    fn view(&self) -> View<'_, B::Element> {
        B::view(self)
    }
}

impl<B: Writable> Writable for &mut B {}
