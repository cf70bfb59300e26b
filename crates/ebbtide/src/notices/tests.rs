//! The two rules, on wires in memory.

use std::sync::Arc;
use std::thread::sleep;
use std::time::Instant;

use super::*;

fn ranks<const N: usize>() -> [Peers; N] {
    let inboxes = Arc::<Inboxes>::default();
    std::array::from_fn(|rank| Peers::new(inboxes.wires(rank, N), rank, N))
}

pub(super) fn fail(peers: &Peers) {
    peers.tell(|_| Notice::Failed { cause: FailureCause::Aborted, depth: 0 });
}

/// When the rank may abort.
pub(super) fn wait_until_told(peers: &Peers) -> Instant {
    while !peers.have_been_told() {
        sleep(Duration::from_millis(1));
    }
    Instant::now()
}

#[test]
fn a_frozen_peer_has_no_lease_by_the_time_of_the_abort_and_then_finds_the_notice() {
    let [failing, frozen] = ranks();
    assert!(frozen.look().failure.is_none());
    fail(&failing);
    wait_until_told(&failing);
    assert!(!frozen.has_lease());
    let cause = FailureCause::Transport("rank 0 reports: the communicator was aborted".into());
    assert_eq!(frozen.look().failure, Some(cause));
    assert!(!frozen.has_lease());
}

#[test]
fn a_notice_that_a_slow_peer_passes_on_outlasts_the_next_ranks_lease() {
    let [failing, slow] = ranks();
    fail(&failing);
    assert!(!failing.have_been_told());
    sleep(QUIET);
    let answered = Instant::now();
    fail(&slow);
    assert!(wait_until_told(&failing) - answered > LEASE);
}

#[test]
fn nobody_waits_for_a_rank_that_has_left() {
    let [failing, left] = ranks();
    let tally = Tally { collectives: 3, transfers: 1 };
    left.tell(|_| Notice::Left(tally));
    drop(left);
    let news = failing.look();
    assert_eq!((news.failure, news.loss, news.departures), (None, None, vec![(1, tally)]));
    fail(&failing);
    assert!(failing.have_been_told());
}

#[test]
fn splits_share_wires_but_not_notices() {
    let whole: [Peers; 3] = ranks();
    let [first, second] = [(); 2].map(|()| whole.each_ref().map(|peers| peers.split(&[2, 0])));
    let ([Some(first_0), None, Some(first_2)], [Some(second_0), None, Some(_)]) = (&first, &second)
    else {
        panic!("rank 1 stays out");
    };
    fail(first_2);
    assert!(first_0.look().failure.unwrap().to_string().starts_with("rank 0 reports"));
    assert!(second_0.look().failure.is_none() && whole[0].look().failure.is_none());
}
