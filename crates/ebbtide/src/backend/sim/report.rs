//! What a simulated device has to say about its user.

use std::fmt;

/// A broken rule, which on a GPU could be a wrong result or a fault.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Violation {
    /// Which rule.
    pub kind: ViolationKind,
    /// The work and the addresses involved.
    pub message: String,
}

/// The rules that a simulated device checks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ViolationKind {
    /// Two accesses to the same physical memory, at least one a write, with no order between them.
    Race,
    /// An access to an address that is not mapped, or not yet usable.
    Unmapped,
    /// Memory was unmapped while registered, or before the host had seen its accesses finish.
    EarlyUnmap,
    /// A call that a driver would refuse.
    Misuse,
}

impl Violation {
    pub(super) fn misuse(message: impl Into<String>) -> Self {
        Self { kind: ViolationKind::Misuse, message: message.into() }
    }
}

impl fmt::Display for Violation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

macro_rules! call_kinds {
    ($($variant:ident $name:literal,)*) => {
        /// A call that the runtime makes to its device.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum CallKind {
            $(#[doc = concat!("The call for ", $name, ".")] $variant,)*
        }

        impl CallKind {
            const ALL: &[Self] = &[$(Self::$variant),*];

            pub(super) fn name(self) -> &'static str {
                match self { $(Self::$variant => $name,)* }
            }
        }
    };
}

call_kinds! {
    FreeBytes "asking how much memory is free",
    ReserveAddresses "reserving addresses",
    FreeAddresses "freeing addresses",
    CreatePage "creating a page",
    ReleasePage "releasing a page",
    Map "mapping a page",
    GrantAccess "making mappings usable",
    Unmap "unmapping a page",
    CreateStream "creating a stream",
    DestroyStream "destroying a stream",
    CreateEvent "creating an event",
    DestroyEvent "destroying an event",
    Record "recording an event",
    Wait "making a stream wait for an event",
    Query "asking whether an event has finished",
    Synchronize "making the host wait for an event",
    Fill "filling memory",
    Copy "copying within the device",
    Upload "copying to the device",
    Download "copying to the host",
    Offload "offloading memory",
    Restore "restoring offloaded memory",
    Hold "holding a stream",
    BeginCapture "beginning a capture",
    EndCapture "ending a capture",
    Launch "launching a graph",
    DestroyGraph "destroying a graph",
    CaptureId "asking whether a stream is capturing",
    TieToCapture "tying a resource to a capture",
    NewCommId "making a communicator id",
    Join "joining a communicator",
    Submit "queueing collectives",
    Split "splitting a communicator",
    Register "registering memory",
    Abort "aborting a communicator",
    Close "closing a communicator",
    AllocatePinned "allocating pinned host memory",
}

/// How many calls of each kind the runtime has made. The application's kernels are not counted.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Calls([u64; CallKind::ALL.len()]);

impl Default for Calls {
    fn default() -> Self {
        Self([0; CallKind::ALL.len()])
    }
}

impl Calls {
    pub(super) fn count(&mut self, kind: CallKind) {
        self.0[kind as usize] += 1;
    }

    /// The calls of one kind.
    pub fn of(&self, kind: CallKind) -> u64 {
        self.0[kind as usize]
    }

    /// The calls of every kind.
    pub fn total(&self) -> u64 {
        self.0.iter().sum()
    }
}

impl fmt::Debug for Calls {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let made = CallKind::ALL.iter().zip(self.0).filter(|(_, n)| *n > 0);
        f.debug_map().entries(made).finish()
    }
}

/// What has been created on a device and not yet destroyed. The default is nothing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Resources {
    /// Ranges of addresses.
    pub reservations: usize,
    /// Physical pages.
    pub pages: usize,
    /// Mappings of pages.
    pub mappings: usize,
    /// Streams.
    pub streams: usize,
    /// Events.
    pub events: usize,
    /// Graphs.
    pub graphs: usize,
    /// Communicators.
    pub communicators: usize,
    /// Pages registered with a communicator.
    pub registrations: usize,
}
