//! A listener that lets in only the holders of a join's secret.

use std::io::{self, ErrorKind, Read};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use bytemuck::{Pod, Zeroable};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

pub(super) type Secret = [u8; 16];

/// Callers that have not yet said who they are. Further ones wait in the kernel's queue.
const MOST_STRANGERS: usize = 128;
/// A rank speaks at once, so after this long a stranger makes room for the next.
const STRANGER_TIMEOUT: Duration = Duration::from_millis(500);
const PAUSE: Timespec = Timespec { tv_sec: 0, tv_nsec: 20_000_000 };

/// The first thing that a rank says on a connection.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Hello {
    pub secret: Secret,
    pub rank: u32,
    pub world: u32,
    /// Where its own door is.
    pub port: u32,
}

struct Stranger {
    socket: TcpStream,
    said: Vec<u8>,
    since: Instant,
}

pub(super) struct Door {
    listener: TcpListener,
    secret: Secret,
    strangers: Vec<Stranger>,
}

impl Door {
    /// Listens on the one address of `place`, at a port of the system's choice.
    pub fn open(mut place: SocketAddr, secret: Secret) -> io::Result<Self> {
        place.set_port(0);
        let listener = TcpListener::bind(place)?;
        // All the ranks of a large job call at once, and the default queue holds 128.
        rustix::net::listen(&listener, i32::MAX)?;
        listener.set_nonblocking(true)?;
        Ok(Self { listener, secret, strangers: Vec::new() })
    }

    pub fn address(&self) -> io::Result<SocketAddr> {
        self.listener.local_addr()
    }

    /// Waits for a caller, or for any of `others` to become readable, and says whether one
    /// of those did.
    pub fn wait<'a, S: AsFd + 'a>(&self, others: impl IntoIterator<Item = &'a S>) -> bool {
        let watch = |socket| PollFd::new(socket, PollFlags::IN);
        let mut sockets: Vec<_> = others.into_iter().map(watch).collect();
        let others = sockets.len();
        sockets.extend(self.strangers.iter().map(|s| PollFd::new(&s.socket, PollFlags::IN)));
        if self.strangers.len() < MOST_STRANGERS {
            sockets.push(PollFd::new(&self.listener, PollFlags::IN));
        }
        let pause = Some(&PAUSE).filter(|_| self.strangers.len() >= MOST_STRANGERS);
        poll(&mut sockets, pause).is_ok()
            && sockets[..others].iter().any(|socket| !socket.revents().is_empty())
    }

    /// The callers that have now given the secret. Does not block.
    pub fn admit(&mut self) -> io::Result<Vec<(Hello, TcpStream)>> {
        if self.strangers.len() >= MOST_STRANGERS {
            self.strangers.retain(|stranger| stranger.since.elapsed() < STRANGER_TIMEOUT);
        }
        while self.strangers.len() < MOST_STRANGERS {
            match self.listener.accept() {
                Ok((socket, _)) => {
                    socket.set_nonblocking(true)?;
                    let (said, since) = (Vec::new(), Instant::now());
                    self.strangers.push(Stranger { socket, said, since });
                }
                Err(error) if matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE)) => {
                    return Err(error);
                }
                // Nobody is there, or a caller has hung up already.
                Err(_) => break,
            }
        }
        let mut admitted = Vec::new();
        for mut stranger in std::mem::take(&mut self.strangers) {
            let missing = (size_of::<Hello>() - stranger.said.len()) as u64;
            match (&stranger.socket).take(missing).read_to_end(&mut stranger.said) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => {
                    self.strangers.push(stranger);
                }
                _ => {
                    let hello = bytemuck::try_pod_read_unaligned::<Hello>(&stranger.said).ok();
                    let known = hello.filter(|hello| hello.secret == self.secret);
                    admitted.extend(known.map(|hello| (hello, stranger.socket)));
                }
            }
        }
        Ok(admitted)
    }
}
