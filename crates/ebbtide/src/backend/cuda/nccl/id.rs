//! An `ncclUniqueId` that also says where the ranks meet to connect their wires.
//!
//! NCCL's own part is a number and the address of its root, on the interface that it chose for
//! ranks to find each other. The rest is zeros, which it only hashes. So the invitation goes there,
//! and ranks that are not ebbtide's join with the same bytes.

use std::io::{self, ErrorKind};
use std::net::{SocketAddr, SocketAddrV6};
use std::time::Duration;

use bytemuck::{Pod, Zeroable};
use cudarc::nccl::result;

use super::calls::failure;
use crate::backend::cuda::context::Context;
use crate::backend::cuda::loader;
use crate::backend::cuda::public::Library;
use crate::backend::cuda::timeout::timed_out;
use crate::notices::tcp::Invitation;
use crate::{CommId, Error, Result};

/// Its last byte is the version of what the ranks say to each other.
const MARK: [u8; 6] = *b"ebbtd1";

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Layout {
    magic: u64,
    family: u16,
    root_port: u16,
    /// For IPv6, the flow label.
    ipv4: [u8; 4],
    ipv6: [u8; 16],
    scope: u32,
    nccl_rest: [u32; 17],
    ours: Ours,
}

#[derive(Clone, Copy, PartialEq, Pod, Zeroable)]
#[repr(C)]
struct Ours {
    mark: [u8; 6],
    port: u16,
    secret: [u8; 16],
}

impl Layout {
    fn address(&self, port: u16) -> Option<SocketAddr> {
        match self.family.into() {
            libc::AF_INET => Some((self.ipv4, port).into()),
            libc::AF_INET6 => Some(SocketAddrV6::new(self.ipv6.into(), port, 0, self.scope).into()),
            _ => None,
        }
    }
}

pub(in crate::backend::cuda) fn new_id(context: &Context) -> Result<CommId> {
    loader::load(Library::Nccl)?;
    let _entered = context.enter_relaxed()?;
    let id = result::get_uniqueid().map_err(|error| failure("ncclGetUniqueId", error.0))?;
    let mut layout: Layout = bytemuck::cast(id.internal);
    // With this variable each rank may make the id for itself, and all must get the same bytes.
    let has_room = layout.ours == Ours::zeroed() && std::env::var_os("NCCL_COMM_ID").is_none();
    if let Some(place) = layout.address(0).filter(|_| has_room) {
        let Invitation { lobby, secret } = Invitation::issue(place).map_err(no_wires)?;
        layout.ours = Ours { mark: MARK, port: lobby.port(), secret };
    }
    Ok(CommId::from_bytes(bytemuck::cast(layout)))
}

pub(super) fn invitation(id: &CommId, world: usize) -> Option<Invitation> {
    let layout: Layout = bytemuck::cast(id.to_bytes());
    let Ours { mark, port, secret } = layout.ours;
    let lobby = layout.address(port).filter(|_| mark == MARK);
    if lobby.is_none() && world > 1 {
        tracing::warn!(
            "this id did not come from `CommId::new`, or NCCL_COMM_ID is set, so the ranks cannot \
             tell each other of a failure: after one aborts, the others' results may be wrong"
        );
    }
    lobby.map(|lobby| Invitation { lobby, secret })
}

/// Why a join could not connect its wires.
pub(super) fn unreachable(error: io::Error, timeout: Duration) -> Error {
    match error.kind() {
        ErrorKind::TimedOut | ErrorKind::WouldBlock => timed_out("joining", timeout),
        ErrorKind::InvalidInput if error.raw_os_error().is_none() => {
            Error::InvalidArgument(error.to_string())
        }
        ErrorKind::ConnectionRefused | ErrorKind::ConnectionReset | ErrorKind::UnexpectedEof => {
            no_wires(io::Error::other(format!(
                "{error}; the id has been used already, or a rank or the id's maker has gone"
            )))
        }
        _ => no_wires(error),
    }
}

fn no_wires(error: io::Error) -> Error {
    let (code, message) = (error.raw_os_error().unwrap_or(-1), error.to_string());
    Error::Driver { call: "connecting to the other ranks", code, message }
}
