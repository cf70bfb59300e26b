//! Wires between processes and machines: one TCP connection for each pair of ranks.
//!
//! The kernel does what a frozen or dead process cannot. It acknowledges a notice and keeps it
//! for the next look, closes a dead rank's connections, and probes for a machine that has gone.

mod door;
mod join;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::io::{self, ErrorKind, Read};
use std::net::TcpStream;
use std::os::fd::AsRawFd;
use std::time::Duration;

use bytemuck::{Pod, Zeroable};
pub(crate) use join::{Invitation, Joining};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::net::{SendFlags, sockopt};

use super::{Heard, Notice, SILENCE, Tally, Wires};
use crate::FailureCause;

const PROBE_INTERVAL: Duration = Duration::from_secs(1);

const LEFT: u32 = 1;
const QUIT: u32 = 2;
const FAILED: u32 = 3;

/// A notice on the wire. As for NCCL, all ranks have one byte order.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Frame {
    key: u64,
    kind: u32,
    is_mismatch: u32,
    depth: u64,
    collectives: u64,
    transfers: u64,
    /// Cut to fit, and padded with zeros.
    text: [u8; 512],
}

impl Frame {
    fn new(key: u64, notice: &Notice) -> Self {
        let frame = Self { key, depth: notice.depth(), ..Self::zeroed() };
        let (kind, cause) = match notice {
            &Notice::Left(Tally { collectives, transfers }) => {
                return Self { kind: LEFT, collectives, transfers, ..frame };
            }
            Notice::Quit(cause) => (QUIT, cause),
            Notice::Failed { cause, .. } => (FAILED, cause),
        };
        let (is_mismatch, text) = match cause {
            FailureCause::Mismatch(text) => (1, text.clone()),
            cause => (0, cause.to_string()),
        };
        let mut frame = Self { kind, is_mismatch, ..frame };
        frame.text.iter_mut().zip(text.bytes()).for_each(|(to, byte)| *to = byte);
        frame
    }

    fn heard(self) -> Heard {
        let Self { key, kind, is_mismatch, depth, collectives, transfers, text } = self;
        let text = String::from_utf8_lossy(&text).trim_end_matches('\0').to_owned();
        let cause = match is_mismatch {
            0 => FailureCause::Transport(text),
            _ => FailureCause::Mismatch(text),
        };
        let notice = match kind {
            LEFT => Notice::Left(Tally { collectives, transfers }),
            QUIT => Notice::Quit(cause),
            _ => Notice::Failed { cause, depth },
        };
        Heard::Notice(key, notice)
    }
}

struct Wire {
    socket: TcpStream,
    /// The start of a frame.
    received: Vec<u8>,
    /// What the kernel had no room for.
    unsent: Vec<u8>,
    /// The kernel reports an error once, and a send may be the call that gets it.
    error: Option<ErrorKind>,
}

impl Wire {
    fn new(socket: TcpStream) -> io::Result<Self> {
        socket.set_nonblocking(true)?;
        socket.set_nodelay(true)?;
        sockopt::set_socket_keepalive(&socket, true)?;
        sockopt::set_tcp_keepidle(&socket, PROBE_INTERVAL)?;
        sockopt::set_tcp_keepintvl(&socket, PROBE_INTERVAL)?;
        sockopt::set_tcp_user_timeout(&socket, SILENCE.as_millis() as u32)?;
        Ok(Self { socket, received: Vec::new(), unsent: Vec::new(), error: None })
    }

    fn flush(&mut self) {
        // A C host may not have turned SIGPIPE off.
        match rustix::net::send(&self.socket, &self.unsent, SendFlags::NOSIGNAL) {
            Ok(sent) => drop(self.unsent.drain(..sent)),
            Err(rustix::io::Errno::AGAIN | rustix::io::Errno::INTR) => {}
            Err(error) => _ = self.error.get_or_insert(error.kind()),
        }
    }

    /// The frames that have come, and then the wire's end if that has too.
    fn read(&mut self) -> Vec<Heard> {
        let error = self.socket.read_to_end(&mut self.received).err().map(|error| error.kind());
        let frames = self.received.chunks_exact(size_of::<Frame>());
        let mut heard: Vec<_> =
            frames.map(|frame| bytemuck::pod_read_unaligned::<Frame>(frame).heard()).collect();
        self.received.drain(..heard.len() * size_of::<Frame>());
        heard.extend(match self.error.or(error) {
            Some(ErrorKind::WouldBlock) => None,
            None | Some(ErrorKind::ConnectionReset | ErrorKind::BrokenPipe) => Some(Heard::Closed),
            Some(_) => Some(Heard::Lost),
        });
        heard
    }
}

/// The wires that are still open, by rank.
struct Mesh(BTreeMap<usize, Wire>);

impl Wires for Mesh {
    fn reaches(&self, rank: usize) -> bool {
        self.0.contains_key(&rank)
    }

    fn send(&mut self, to: usize, key: u64, notice: &Notice) {
        if let Some(wire) = self.0.get_mut(&to) {
            wire.unsent.extend(bytemuck::bytes_of(&Frame::new(key, notice)));
            wire.flush();
        }
    }

    fn has_delivered(&self, to: usize) -> bool {
        self.0.get(&to).is_none_or(|wire| {
            let mut unacknowledged: libc::c_int = 0;
            // SAFETY: the socket is open, and this request writes one `int`.
            unsafe { libc::ioctl(wire.socket.as_raw_fd(), libc::TIOCOUTQ, &mut unacknowledged) };
            wire.unsent.is_empty() && unacknowledged == 0
        })
    }

    fn receive(&mut self) -> Vec<(usize, Heard)> {
        self.0.values_mut().filter(|wire| !wire.unsent.is_empty()).for_each(Wire::flush);
        let watch = |wire| PollFd::new(wire, PollFlags::IN);
        let mut sockets: Vec<_> = self.0.values().map(|wire| watch(&wire.socket)).collect();
        // If asking fails, read them all: a look must not miss a notice.
        let asked = poll(&mut sockets, Some(&Timespec::default())).is_ok();
        let due: Vec<bool> = sockets.iter().map(|s| !asked || !s.revents().is_empty()).collect();
        let (mut due, mut heard) = (due.into_iter(), Vec::new());
        self.0.retain(|&rank, wire| {
            let news = if due.next() == Some(true) { wire.read() } else { Vec::new() };
            let open = !matches!(news.last(), Some(Heard::Closed | Heard::Lost));
            heard.extend(news.into_iter().map(|news| (rank, news)));
            open
        });
        heard
    }
}

impl Drop for Mesh {
    /// Closing with bytes unread resets a connection, which can lose our last notice.
    fn drop(&mut self) {
        self.receive();
    }
}
