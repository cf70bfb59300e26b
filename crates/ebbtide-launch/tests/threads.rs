//! Jobs whose ranks are threads. The `ebbtide` command's tests cover the launchers.

use ebbtide::{BackendKind, Reduce};
use ebbtide_launch::{Error, Job, Launch, Rank};

fn job(backend: BackendKind, ranks: usize) -> Job {
    Launch::new().backend(backend).ranks(Some(ranks)).plan().unwrap()
}

fn all_reduce(rank: &Rank, value: i32) -> Result<i32, Error> {
    let stream = rank.runtime().stream()?;
    let reducing =
        rank.communicator().all_reduce(&stream, stream.upload(&[value])?, Reduce::Sum)?;
    Ok(stream.read(&reducing.synchronize()?)?[0])
}

#[test]
fn gathers_are_in_rank_order_even_with_no_device_bytes() {
    let last = job(BackendKind::Sim, 5).run(|rank| {
        let rounds = (0..50).map(|round| rank.gather(&(round + rank.index())));
        rounds.collect::<Result<Vec<_>, _>>().map(|mut rounds| rounds.remove(49))
    });
    assert_eq!(last.unwrap(), Some(vec![49, 50, 51, 52, 53]));
}

#[test]
fn two_jobs_at_once_keep_apart() {
    std::thread::scope(|scope| {
        for (ranks, value) in [(2, 1), (3, 100)] {
            scope.spawn(move || {
                let sum = job(BackendKind::Host, ranks).run(|rank| all_reduce(rank, value));
                assert_eq!(sum.unwrap(), Some(ranks as i32 * value));
            });
        }
    });
}

#[test]
fn the_first_failure_is_the_jobs_and_releases_the_other_ranks() {
    let outcome = job(BackendKind::Host, 3).run(|rank| match rank.index() {
        0 => all_reduce(rank, 1).map(drop),
        1 => rank.gather(&()).map(drop),
        _ => Err(Error::Usage("the cause".into())),
    });
    assert_eq!(outcome.unwrap_err().to_string(), "the cause");
}

#[test]
#[should_panic = "the cause"]
fn a_panic_on_one_rank_reaches_the_caller() {
    let _ = job(BackendKind::Host, 2).run(|rank| {
        assert!(rank.index() == 0, "the cause");
        all_reduce(rank, 1)
    });
}
