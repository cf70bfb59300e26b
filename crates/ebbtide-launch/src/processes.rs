//! Ranks as child processes, as NCCL prefers and as sharing a GPU requires.
//!
//! The parent holds no rank. It relays the children's messages over a socket that is their
//! standard input, and ends them all when one fails.

use std::io::{self, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process, set_parent_process_death_signal};
use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::iterator::Signals;

use crate::exchange::{Exchange, MAX_MESSAGE_BYTES, late};
use crate::rank::Setup;
use crate::signals::exit_for;
use crate::{Error, environment};

/// Tells a child its place, as `rank/world`.
const RANK_VARIABLE: &str = "EBBTIDE_RANK";
/// How long the survivors get to notice a failure for themselves, and then to obey SIGTERM.
const GRACE: Duration = Duration::from_secs(3);

/// This process's rank and world, if a job started it.
pub(crate) fn own_rank() -> Result<Option<(usize, usize)>, Error> {
    let Ok(value) = std::env::var(RANK_VARIABLE) else {
        return Ok(None);
    };
    match value.split_once('/').map(|(rank, world)| (rank.parse(), world.parse())) {
        Some((Ok(rank), Ok(world))) if rank < world => Ok(Some((rank, world))),
        _ => Err(not_started_by_a_job()),
    }
}

fn not_started_by_a_job() -> Error {
    Error::Usage(format!("{RANK_VARIABLE} is only for the ranks that ebbtide starts; unset it"))
}

pub(crate) fn same_command() -> Result<Command, Error> {
    let mut command = Command::new(std::env::current_exe().map_err(Error::Start)?);
    command.args(std::env::args_os().skip(1));
    Ok(command)
}

pub(crate) fn supervise(setup: &Setup, world: usize) -> Result<(), Error> {
    let mut children = Children(Vec::new());
    let mut sockets = Vec::new();
    for rank in 0..world {
        let (ours, theirs) = UnixStream::pair().map_err(Error::Start)?;
        let mut command = same_command()?;
        command.env(RANK_VARIABLE, format!("{rank}/{world}")).stdin(OwnedFd::from(theirs));
        environment::prepare(&mut command, setup.sharing, rank);
        // SAFETY: the closure makes one system call, which is safe between fork and exec.
        unsafe { command.pre_exec(|| Ok(set_parent_process_death_signal(Some(Signal::KILL))?)) };
        children.0.push(command.spawn().map_err(Error::Start)?);
        sockets.push(ours);
    }
    // When a child goes, the relay ends and closes every socket, which tells the others.
    thread::Builder::new().spawn(move || relay(sockets)).map_err(Error::Start)?;
    let stops_at_once = setup.handles_signals && setup.last_words.is_none();
    let passed_on: &[i32] = if stops_at_once { &[] } else { &[SIGTERM, SIGINT] };
    let mut signals = Signals::new(passed_on).map_err(Error::Start)?;
    let mut received = None;
    let outcome = children.wait(|| {
        let signal = signals.pending().next()?;
        received = Some(signal);
        Signal::from_named_raw(signal)
    });
    match received {
        Some(signal) if setup.handles_signals => exit_for(signal),
        _ => outcome,
    }
}

fn relay(mut sockets: Vec<UnixStream>) -> io::Result<()> {
    loop {
        let round = sockets.iter_mut().map(read_frame).collect::<io::Result<Vec<_>>>()?;
        for socket in &mut sockets {
            round.iter().try_for_each(|message| write_frame(socket, message))?;
        }
    }
}

/// Kills whichever are left when it drops.
struct Children(Vec<Child>);

impl Children {
    fn wait(mut self, mut signal_for_first: impl FnMut() -> Option<Signal>) -> Result<(), Error> {
        let mut failure: Option<(Error, Instant)> = None;
        let mut warned = false;
        loop {
            let mut running = Vec::new();
            for (rank, child) in self.0.iter_mut().enumerate() {
                match child.try_wait().map_err(Error::Start)? {
                    None => running.push(Pid::from_child(child)),
                    Some(status) if !status.success() && failure.is_none() => {
                        failure = Some((Error::RankFailed { rank, status }, Instant::now()));
                    }
                    Some(_) => {}
                }
            }
            let first = Pid::from_child(&self.0[0]);
            if let Some(signal) = signal_for_first().filter(|_| running.contains(&first)) {
                let _ = kill_process(first, signal);
            }
            let since = failure.as_ref().map_or(Duration::ZERO, |(_, at)| at.elapsed());
            if running.is_empty() || since > 2 * GRACE {
                return failure.map_or(Ok(()), |(error, _)| Err(error));
            }
            if since > GRACE && !std::mem::replace(&mut warned, true) {
                for pid in running {
                    let _ = kill_process(pid, Signal::TERM);
                }
            }
            thread::sleep(Duration::from_millis(10));
        }
    }
}

impl Drop for Children {
    fn drop(&mut self) {
        for child in &mut self.0 {
            let _ = child.kill();
            let _ = child.wait();
        }
    }
}

struct Parent {
    socket: Mutex<UnixStream>,
    rank: usize,
    world: usize,
}

/// A child's end of the relay.
pub(crate) fn connect(rank: usize, world: usize) -> Result<Arc<dyn Exchange>, Error> {
    let socket = UnixStream::from(io::stdin().as_fd().try_clone_to_owned().map_err(Error::Start)?);
    socket.local_addr().map_err(|_| not_started_by_a_job())?;
    Ok(Arc::new(Parent { socket: Mutex::new(socket), rank, world }))
}

impl Exchange for Parent {
    fn rank(&self) -> usize {
        self.rank
    }

    fn world(&self) -> usize {
        self.world
    }

    fn all_gather(&self, message: &[u8], patience: Duration) -> Result<Vec<Vec<u8>>, Error> {
        let socket = &mut *self.socket.lock().unwrap_or_else(PoisonError::into_inner);
        socket
            .set_read_timeout(Some(patience))
            .and_then(|()| socket.set_write_timeout(Some(patience)))
            .and_then(|()| write_frame(socket, message))
            .and_then(|()| (0..self.world).map(|_| read_frame(socket)).collect())
            .map_err(|error| match error.kind() {
                io::ErrorKind::WouldBlock | io::ErrorKind::TimedOut => late(patience),
                _ => Error::Exchange(format!("a rank has gone ({error})")),
            })
    }
}

fn write_frame(socket: &mut UnixStream, message: &[u8]) -> io::Result<()> {
    socket.write_all(&message.len().to_le_bytes())?;
    socket.write_all(message)
}

fn read_frame(socket: &mut UnixStream) -> io::Result<Vec<u8>> {
    let mut length = [0; size_of::<usize>()];
    socket.read_exact(&mut length)?;
    let length = usize::from_le_bytes(length);
    if length > MAX_MESSAGE_BYTES {
        return Err(io::ErrorKind::InvalidData.into());
    }
    let mut message = vec![0; length];
    socket.read_exact(&mut message)?;
    Ok(message)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn relayed(world: usize) -> Vec<Parent> {
        let (ours, theirs): (Vec<_>, Vec<_>) =
            (0..world).map(|_| UnixStream::pair().unwrap()).unzip();
        thread::spawn(move || relay(ours));
        let parent = |(rank, socket)| Parent { socket: Mutex::new(socket), rank, world };
        theirs.into_iter().enumerate().map(parent).collect()
    }

    #[test]
    fn the_relay_gives_every_rank_every_message() {
        thread::scope(|scope| {
            for end in relayed(3) {
                scope.spawn(move || {
                    let all = end.all_gather(&vec![7; end.rank], Duration::from_secs(60));
                    assert_eq!(all.unwrap(), [vec![], vec![7], vec![7, 7]]);
                });
            }
        });
    }

    #[test]
    fn a_rank_that_goes_releases_the_others() {
        let first = relayed(2).swap_remove(0);
        let error = first.all_gather(b"x", Duration::from_secs(60)).unwrap_err();
        assert!(error.to_string().contains("a rank has gone"), "{error}");
    }

    #[test]
    fn one_failure_ends_a_child_that_would_wait_for_ever() {
        let start = |program, argument| Command::new(program).arg(argument).spawn().unwrap();
        let error =
            Children(vec![start("sleep", "600"), start("false", "")]).wait(|| None).unwrap_err();
        assert!(matches!(error, Error::RankFailed { rank: 1, .. }), "{error}");
    }
}
