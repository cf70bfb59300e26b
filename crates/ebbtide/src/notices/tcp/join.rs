//! How ranks find each other, with no help from NCCL: some of its ranks may not be ebbtide's.
//!
//! Whoever makes an id opens a lobby, and the id says where. Before a rank joins NCCL, it learns
//! there who came before it, and connects to each. So once NCCL's own join has returned on any
//! rank, every wire is in place, and the lobby and the ranks' doors close.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::io::{self, ErrorKind, Read, Write};
use std::net::{IpAddr, Ipv6Addr, SocketAddr, TcpStream};
use std::os::unix::net::UnixStream;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use bytemuck::{Pod, Zeroable};
use rustix::rand::{GetRandomFlags, getrandom};

use super::door::{Door, Hello, Secret};
use super::{Mesh, Wire};
use crate::notices::Wires;

const WELCOME: u32 = 0;
const OTHER_WORLD: u32 = 1;
const RANK_TAKEN: u32 = 2;

/// The lobby's answer to a hello: a verdict, and then the number of guests or the true world.
type Answer = [u32; 2];

/// A rank that is in the lobby, and where its door is.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Guest {
    rank: u32,
    port: u32,
    address: [u8; 16],
}

/// What a rank needs in order to take part.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Invitation {
    pub lobby: SocketAddr,
    pub secret: Secret,
}

impl Invitation {
    /// Opens a lobby on the address of `place`. It lasts until one join has ended, well or not.
    pub fn issue(place: SocketAddr) -> io::Result<Self> {
        let mut secret = Secret::default();
        getrandom(&mut secret, GetRandomFlags::empty())?;
        let door = Door::open(place, secret)?;
        let lobby = door.address()?;
        std::thread::Builder::new().name("ebbtide-lobby".into()).spawn(move || {
            if let Err(error) = run_lobby(door) {
                tracing::error!(%error, "cannot introduce the ranks to each other");
            }
        })?;
        Ok(Self { lobby, secret })
    }

    /// Connects to the ranks that have come so far, and awaits the rest in the background.
    pub fn accept(self, rank: usize, world: usize, timeout: Duration) -> io::Result<Joining> {
        let deadline = Instant::now() + timeout;
        let mut lobby = call(self.lobby, deadline)?;
        let door = Door::open(lobby.local_addr()?, self.secret)?;
        let (port, rank, world) = (door.address()?.port().into(), rank as u32, world as u32);
        let hello = Hello { secret: self.secret, rank, world, port };
        let (stop, stopped) = UnixStream::pair()?;
        let admit = move || admit_ranks(door, hello, &stopped);
        let later = std::thread::Builder::new().name("ebbtide-door".into()).spawn(admit)?;

        lobby.write_all(bytemuck::bytes_of(&hello))?;
        let refused = |message| Err(io::Error::new(ErrorKind::InvalidInput, message));
        let guests = match read::<Answer>(&mut lobby)? {
            [WELCOME, guests] => guests.min(world),
            [OTHER_WORLD, other] => {
                return refused(format!(
                    "rank {rank} joins a world of {world}, but an earlier rank joined a world of \
                     {other}"
                ));
            }
            _ => return refused(format!("rank {rank} has already joined this communicator")),
        };
        let mut earlier = BTreeMap::new();
        for _ in 0..guests {
            let guest: Guest = read(&mut lobby)?;
            // The lobby's address says which interface a link-local one is on.
            let mut place = self.lobby;
            place.set_ip(Ipv6Addr::from(guest.address).to_canonical());
            place.set_port(guest.port as u16);
            let mut socket = call(place, deadline)?;
            socket.write_all(bytemuck::bytes_of(&hello))?;
            earlier.insert(guest.rank as usize, socket);
        }
        // Each has our wire once it has answered.
        earlier.values_mut().try_for_each(|socket| read::<Answer>(socket).map(drop))?;
        Ok(Joining { earlier, later, stop, _lobby: lobby })
    }
}

/// A rank whose door is still open. Dropping it closes that, and the lobby.
pub(crate) struct Joining {
    earlier: BTreeMap<usize, TcpStream>,
    later: JoinHandle<io::Result<BTreeMap<usize, TcpStream>>>,
    stop: UnixStream,
    _lobby: TcpStream,
}

impl Joining {
    /// Call it once every rank is known to have returned from [`Invitation::accept`].
    pub fn finish(self) -> io::Result<Box<dyn Wires>> {
        drop(self.stop);
        let later = self.later.join().map_err(|_| io::Error::other("a thread panicked"))??;
        let sockets = self.earlier.into_iter().chain(later);
        let wires = sockets.map(|(rank, socket)| Ok((rank, Wire::new(socket)?)));
        Ok(Box::new(Mesh(wires.collect::<io::Result<_>>()?)))
    }
}

fn run_lobby(mut door: Door) -> io::Result<()> {
    let (mut guests, mut sockets, mut world) = (Vec::<Guest>::new(), Vec::new(), None);
    // A guest says no more, so its socket becomes readable only by closing.
    while world != Some(guests.len() as u32) && !door.wait(&sockets) {
        for (hello, mut socket) in door.admit()? {
            let world = *world.get_or_insert(hello.world);
            let (answer, earlier): (Answer, &[Guest]) = if hello.world != world {
                ([OTHER_WORLD, world], &[])
            } else if guests.iter().any(|guest| guest.rank == hello.rank) {
                ([RANK_TAKEN, 0], &[])
            } else {
                ([WELCOME, guests.len() as u32], &guests)
            };
            let address = match socket.peer_addr()?.ip() {
                IpAddr::V4(address) => address.to_ipv6_mapped().octets(),
                IpAddr::V6(address) => address.octets(),
            };
            socket.set_nonblocking(false)?;
            socket.set_write_timeout(Some(crate::notices::SILENCE))?;
            socket.write_all(
                &[bytemuck::bytes_of(&answer), bytemuck::cast_slice(earlier)].concat(),
            )?;
            if answer[0] == WELCOME {
                guests.push(Guest { rank: hello.rank, port: hello.port, address });
                sockets.push(socket);
            }
        }
    }
    Ok(())
}

fn admit_ranks(
    mut door: Door,
    ours: Hello,
    stopped: &UnixStream,
) -> io::Result<BTreeMap<usize, TcpStream>> {
    let mut ranks = BTreeMap::new();
    while !door.wait([stopped]) {
        for (hello, mut socket) in door.admit()? {
            let belongs = hello.world == ours.world && hello.rank < ours.world;
            if let (true, Entry::Vacant(place)) = (belongs, ranks.entry(hello.rank as usize)) {
                socket.write_all(bytemuck::bytes_of(&[WELCOME, 0]))?;
                place.insert(socket);
            }
        }
    }
    Ok(ranks)
}

fn call(place: SocketAddr, deadline: Instant) -> io::Result<TcpStream> {
    let left = deadline.checked_duration_since(Instant::now()).ok_or(ErrorKind::TimedOut)?;
    let socket = TcpStream::connect_timeout(&place, left)?;
    socket.set_read_timeout(Some(left))?;
    Ok(socket)
}

fn read<T: Pod>(socket: &mut TcpStream) -> io::Result<T> {
    let mut value = T::zeroed();
    socket.read_exact(bytemuck::bytes_of_mut(&mut value)).map(|()| value)
}
