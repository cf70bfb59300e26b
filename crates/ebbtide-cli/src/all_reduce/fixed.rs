//! The flags of nccl-tests that have only one value here. People's scripts pass them, nearly always
//! at their defaults, so each is accepted at that value and explained at any other.

use clap::{Arg, Command};

const HEADING: &str = "Flags of nccl-tests, accepted at these values";
const NOT_YET: &str = "other values are not supported yet";

/// The short and long name, the value, and why there is no other.
const ONE_VALUE: [(char, &str, &str, &str); 15] = [
    ('g', "ngpus", "1", "each rank has one GPU; use --ranks or mpirun for more"),
    ('t', "nthreads", "1", "each rank has one thread; use --ranks or mpirun for more"),
    ('z', "blocking", "0", "calls are queued back to back, with one wait; -n 1 times a single one"),
    ('m', "agg_iters", "1", "calls are not aggregated into groups"),
    ('a', "average", "1", "times are always the mean over the ranks"),
    ('N', "run_cycles", "1", "the sizes are run once; raise -n, or repeat the command"),
    ('T', "timeout", "0", "set the limit on a wait with EBBTIDE_CONF=deadline:60s"),
    ('y', "stream_null", "0", "ebbtide never uses the null stream; see --same-stream"),
    ('C', "report_cputime", "0", "the host's time always has a column of its own"),
    ('M', "memory", "0", "the peak memory always has a column of its own"),
    ('u', "unalign", "0", "ebbtide's buffers are always aligned"),
    ('S', "report_timestamps", "0", NOT_YET),
    ('x', "cta_policy", "0", NOT_YET),
    ('D', "device_implementation", "0", NOT_YET),
    ('V', "device_cta_count", "16", NOT_YET),
];
/// The short and long name, and why the value makes no difference.
const ANY_VALUE: [(char, &str, &str); 2] = [
    ('r', "root", "any; an all-reduce has no root"),
    ('p', "parallel_init", "any; the ranks always start in parallel"),
];

pub fn add_to(command: Command) -> Command {
    let flag = |short, long: &'static str| {
        Arg::new(long).short(short).long(long).value_name("N").help_heading(HEADING)
    };
    let one_value = ONE_VALUE.map(|(short, long, only, why)| {
        let check = move |value: &str| match value == only {
            true => Ok(()),
            false => Err(format!("only {only} is supported: {why}")),
        };
        flag(short, long).value_parser(check).help(only).hide_short_help(true)
    });
    let any_value =
        ANY_VALUE.map(|(short, long, why)| flag(short, long).help(why).hide_short_help(true));
    // As with getopt, the last of a repeated flag counts.
    command.args(one_value).args(any_value).args_override_self(true)
}
