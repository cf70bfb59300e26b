//! Ranks as processes under Open MPI's `mpirun`, where one can die alone.

mod common;

use std::process::Command;

use common::{BINARY, Server, Shape, greedy_request};

fn under_mpirun(deadline: &str) -> Server {
    let mut mpirun = Command::new("mpirun");
    mpirun.args("--allow-run-as-root --oversubscribe --bind-to none -n 3".split(' ')).arg(BINARY);
    mpirun.env("EBBTIDE_CONF", format!("deadline:{deadline}"));
    Server::start(mpirun, Shape::TINY.write().path(), "--backend host")
}

#[test]
#[ignore = "needs mpirun"]
fn processes_give_the_tokens_of_one_rank() {
    let prompt = Shape::TINY.prompt(30, 1);
    let alone = Server::on_cpu(Shape::TINY.write().path(), "--ranks 1");
    let server = under_mpirun("60s");
    assert_eq!(server.greedy(&prompt, 8).0, alone.greedy(&prompt, 8).0);
    assert_eq!(server.unload().len(), 3);
}

#[test]
#[ignore = "needs mpirun"]
fn a_rank_that_dies_or_freezes_gives_an_error_and_no_hang() {
    for signal in [libc::SIGKILL, libc::SIGSTOP] {
        let mut server = under_mpirun("5s");
        let mut running = server.stream(greedy_request(&[1], 7000));
        running.next().unwrap();
        server.signal(2, signal);
        assert_eq!(running.last().unwrap()["error"]["code"], 503);
        assert!(!server.wait().success());
    }
}
