//! Joining and notices over real sockets: on loopback, and between two network namespaces.

use std::io::{BufRead, BufReader, Lines, Write};
use std::net::SocketAddr;
use std::process::{Child, ChildStdout, Command, Stdio};
use std::thread;
use std::time::Instant;

use super::*;
use crate::notices::Peers;
use crate::notices::tests::{fail, wait_until_told};

const TIMEOUT: Duration = Duration::from_secs(60);

fn invite() -> Invitation {
    Invitation::issue(([127, 0, 0, 1], 0).into()).unwrap()
}

/// Joins these ranks at the same time. The rest of the world never comes to the lobby.
fn join<const N: usize>(to: Invitation, ranks: [usize; N], world: usize) -> [Box<dyn Wires>; N] {
    let accepting = ranks.map(|rank| thread::spawn(move || to.accept(rank, world, TIMEOUT)));
    accepting.map(|thread| thread.join().unwrap().unwrap()).map(|rank| rank.finish().unwrap())
}

#[track_caller]
fn eventually<T>(mut ask: impl FnMut() -> Option<T>) -> T {
    let began = Instant::now();
    loop {
        if let Some(answer) = ask() {
            return answer;
        }
        assert!(began.elapsed() < TIMEOUT, "gave up waiting");
        thread::sleep(Duration::from_millis(2));
    }
}

fn next(wires: &mut dyn Wires, count: usize) -> Vec<(usize, Heard)> {
    let mut heard = Vec::new();
    eventually(|| {
        heard.extend(wires.receive());
        (heard.len() >= count).then_some(())
    });
    heard
}

/// Connecting could reach whatever has the port by now, so this asks the kernel.
fn is_listening(place: SocketAddr) -> bool {
    let (table, port) = (std::fs::read_to_string("/proc/net/tcp").unwrap(), place.port());
    table.contains(&format!("0100007F:{port:04X} 00000000:0000 0A"))
}

#[test]
fn every_pair_gets_a_wire_that_carries_each_kind_of_notice_and_then_its_end() {
    let [mut first, mut second, mut third] = join(invite(), [0, 1, 2], 3);
    let failed =
        |letters| Notice::Failed { cause: FailureCause::Mismatch("é".repeat(letters)), depth: 5 };
    let left = Notice::Left(Tally { collectives: 7, transfers: 2 });
    let quit = Notice::Quit(FailureCause::Transport("why".into()));
    [&left, &quit, &failed(1000)].into_iter().for_each(|notice| third.send(0, 9, notice));
    drop(third);
    let notices = [left, quit, failed(256)].map(|notice| (2, Heard::Notice(9, notice)));
    let heard = next(&mut *first, 4);
    assert_eq!((&heard[..3], &heard[3..]), (&notices[..], &[(2, Heard::Closed)][..]));
    assert_eq!(next(&mut *second, 1), [(2, Heard::Closed)]);
    assert!(first.reaches(1) && second.reaches(0));
}

#[test]
fn ranks_that_are_not_ours_are_left_out_and_the_lobby_still_closes() {
    let invitation = invite();
    assert!(is_listening(invitation.lobby));
    let [first, second] = join(invitation, [3, 1], 4);
    assert_eq!([0, 1, 2].map(|rank| first.reaches(rank)), [false, true, false]);
    assert!(second.reaches(3));
    eventually(|| (!is_listening(invitation.lobby)).then_some(()));
}

#[test]
fn strangers_and_junk_do_no_harm() {
    let invitation = invite();
    let call = || TcpStream::connect(invitation.lobby).unwrap();
    let _silent: Vec<_> = (0..200).map(|_| call()).collect();
    let mut noisy = [call(), call(), call()];
    for (socket, bytes) in noisy.iter_mut().zip([5, 28, 5000]) {
        socket.write_all(&vec![0xff; bytes]).unwrap();
    }
    drop(call());
    assert!(Invitation { secret: [0; 16], ..invitation }.accept(0, 2, TIMEOUT).is_err());

    let [first, second] = join(invitation, [0, 1], 2);
    assert!(first.reaches(1) && second.reaches(0));
}

#[test]
fn a_rank_that_does_not_belong_is_told_why_and_the_rest_join() {
    let invitation = invite();
    let first = invitation.accept(0, 2, TIMEOUT).unwrap();
    let refusal = |rank, world| invitation.accept(rank, world, TIMEOUT).err().unwrap().to_string();
    assert_eq!(refusal(0, 2), "rank 0 has already joined this communicator");
    assert!(refusal(1, 3).contains("an earlier rank joined a world of 2"));
    let second = invitation.accept(1, 2, TIMEOUT).unwrap();
    assert!(first.finish().unwrap().reaches(1) && second.finish().unwrap().reaches(0));
}

/// A process in a network namespace of its own, which takes orders on its standard input.
struct Node {
    process: Child,
    said: Lines<BufReader<ChildStdout>>,
}

const TWO_NODES: &str = "notices::tcp::tests::notices_cross_between_two_network_namespaces";

impl Node {
    fn start(rank: usize) -> Self {
        let mut process = Command::new("unshare")
            .arg("--net")
            .arg(std::env::current_exe().unwrap())
            .args([TWO_NODES, "--exact", "--ignored", "--nocapture", "--quiet"])
            .env("NODE_RANK", rank.to_string())
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let mut node =
            Self { said: BufReader::new(process.stdout.take().unwrap()).lines(), process };
        node.ask("ip link set lo up");
        node
    }

    fn pair() -> [Self; 2] {
        let mut nodes = [0, 1].map(Self::start);
        let other = nodes[1].process.id();
        nodes[0].ask(&format!("ip link add wire type veth peer name wire netns {other}"));
        for (host, node) in (1..).zip(&mut nodes) {
            node.ask(&format!("ip address add 192.0.2.{host}/24 dev wire"));
            node.ask("ip link set wire up");
        }
        let invitation = nodes[0].ask("invite 192.0.2.1:0");
        nodes.iter_mut().for_each(|node| drop(node.ask(&format!("accept {invitation}"))));
        nodes.iter_mut().for_each(|node| assert_eq!(node.ask("finish"), "true"));
        nodes
    }

    fn ask(&mut self, order: &str) -> String {
        writeln!(self.process.stdin.as_mut().unwrap(), "{order}").unwrap();
        let mut lines = self.said.by_ref().map(Result::unwrap);
        lines.find_map(|line| Some(line.strip_prefix('@')?.to_owned())).expect("an answer")
    }

    fn signal(&self, signal: i32) {
        // SAFETY: the process is our child, and has not been waited for.
        assert_eq!(unsafe { libc::kill(self.process.id() as i32, signal) }, 0);
    }

    fn serve(rank: usize) {
        let (mut joining, mut peers) = (None, None::<Peers>);
        for order in io::stdin().lines().map(Result::unwrap) {
            let answer = match order.split(' ').collect::<Vec<_>>()[..] {
                ["ip", ref arguments @ ..] => {
                    assert!(Command::new("ip").args(arguments).status().unwrap().success());
                    String::new()
                }
                ["invite", place] => {
                    let Invitation { lobby, secret } =
                        Invitation::issue(place.parse().unwrap()).unwrap();
                    format!("{lobby} {}", u128::from_ne_bytes(secret))
                }
                ["accept", lobby, secret] => {
                    let secret = secret.parse::<u128>().unwrap().to_ne_bytes();
                    let invitation = Invitation { lobby: lobby.parse().unwrap(), secret };
                    joining = Some(invitation.accept(rank, 2, TIMEOUT).unwrap());
                    String::new()
                }
                ["finish"] => {
                    let wires = joining.take().unwrap().finish().unwrap();
                    let reaches = wires.reaches(1 - rank);
                    peers = Some(Peers::new(wires, rank, 2));
                    reaches.to_string()
                }
                ["fail"] => {
                    peers.iter().for_each(fail);
                    wait_until_told(peers.as_ref().unwrap());
                    String::new()
                }
                ["look"] => {
                    let news = peers.as_ref().unwrap().look();
                    let cause = news.failure.or(news.loss.map(|(cause, _)| cause));
                    cause.map(|cause| cause.to_string()).unwrap_or_default()
                }
                _ => panic!("no order {order:?}"),
            };
            println!("@{answer}");
        }
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

/// In each case, the *first* look after a rank may abort must find the failure.
#[test]
#[ignore = "needs root, or `unshare --user --map-root-user`, and iproute2"]
fn notices_cross_between_two_network_namespaces() {
    if let Ok(rank) = std::env::var("NODE_RANK") {
        return Node::serve(rank.parse().unwrap());
    }
    let [mut failing, mut frozen] = Node::pair();
    assert_eq!(frozen.ask("look"), "");
    frozen.signal(libc::SIGSTOP);
    failing.ask("fail");
    frozen.signal(libc::SIGCONT);
    assert_eq!(frozen.ask("look"), "rank 0 reports: the communicator was aborted");

    let [mut survivor, killed] = Node::pair();
    killed.signal(libc::SIGKILL);
    let heard = eventually(|| Some(survivor.ask("look")).filter(|cause| !cause.is_empty()));
    assert_eq!(heard, "rank 1 has died");

    let [mut failing, mut cut_off] = Node::pair();
    // Without its address, the node drops what comes for it and says nothing.
    cut_off.ask("ip address flush dev wire");
    failing.ask("fail");
    assert_eq!(cut_off.ask("look"), "rank 0 has been out of reach for 20s");
}
