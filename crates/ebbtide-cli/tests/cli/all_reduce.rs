use serde_json::json;

use crate::{column, ebbtide, has_windows, json, refused, succeeds};

#[test]
fn every_type_and_operation_is_right_on_three_ranks() {
    let report = json(&mut ebbtide(
        "all-reduce --backend host --ranks 3 -b 1000 -e 1000 -n 1 -w 0 -d all -o all",
    ));
    let rows = report["rows"].as_array().unwrap();
    assert_eq!(rows.len(), 10 * 5);
    for row in rows {
        assert!(row["in_place"]["wrong"] == 0 && row["out_of_place"]["wrong"] == 0, "{row}");
    }
}

#[test]
fn sizes_and_bandwidths_follow_nccl_tests() {
    let report = json(&mut ebbtide(
        "all-reduce --backend host --ranks 4 -b 1K -e 16K -f 4 -n 2 -g 1 -d half",
    ));
    assert_eq!(column(&report["rows"], "count"), [512, 2048, 8192]);
    let figure = |key: &str| report["rows"][2]["in_place"][key].as_f64().unwrap();
    assert!((figure("algbw_gb_s") * figure("time_us") - 16.384).abs() < 1e-9);
    assert!((figure("busbw_gb_s") / figure("algbw_gb_s") - 1.5).abs() < 1e-9);
}

#[test]
fn a_command_line_for_nccl_tests_runs_as_it_is() {
    for flags in [
        "-t 1 -g 1 -z 0 -G 0 -m 1 -a 1 -p 0 -r 0 -N 1 -T 0 -R 0 -y 0 -C 0",
        "--nthreads 1 --ngpus=1 --blocking 0 --cudagraph 0 --agg_iters 1 --average 1 \
         --parallel_init 1 --root all --run_cycles 1 --timeout 0 --local_register 0",
        "-g1 -g 1 -f 8 -f 2",
    ] {
        let command = format!("all-reduce --backend host -b 1K -e 64K -f 2 -n 1 -c 0 {flags}");
        assert_eq!(column(&json(&mut ebbtide(&command))["rows"], "count").len(), 7);
    }
}

fn check_registered_and_replayed(ranks: &str, registrations: usize) {
    let names = [json!(null), json!("buffers"), json!("window")];
    for (number, name) in names.iter().enumerate().take(registrations) {
        for launches in [0, 3] {
            let flags = format!("-b 0 -e 2200K -i 1100K -n 2 -w 0 -R {number} -G {launches}");
            let report = json(&mut ebbtide(&format!("all-reduce {ranks} {flags}")));
            assert_eq!(
                [&report["registration"], &report["graph_launches"]],
                [name, &json!(launches)]
            );
            let rows = report["rows"].as_array().unwrap();
            assert_eq!(rows.len(), 3);
            for row in rows {
                assert!(
                    row["in_place"]["wrong"] == 0 && row["out_of_place"]["wrong"] == 0,
                    "{row}"
                );
                // Both buffers of every size lie in the one pool.
                assert!(name.is_null() || row["peak_reserved_bytes"] == 8 << 20, "{row}");
            }
        }
    }
}

#[test]
fn buffers_can_be_registered_and_calls_replayed() {
    check_registered_and_replayed("--backend host --ranks 2", 3);
}

#[test]
#[ignore = "needs a GPU"]
fn buffers_can_be_registered_and_calls_replayed_on_a_gpu() {
    check_registered_and_replayed(
        "--backend cuda --ranks 2 --share-gpu",
        2 + usize::from(has_windows()),
    );
}

#[test]
fn the_table_reads_like_that_of_nccl_tests() {
    let table = succeeds(&mut ebbtide("all-reduce --backend host -b 0 -e 20 -i 10 -n 1"));
    let rows = table.lines().filter(|line| !line.starts_with('#'));
    let starts: Vec<_> =
        rows.map(|row| row.split_whitespace().take(5).collect::<Vec<_>>().join(" ")).collect();
    assert_eq!(starts, ["0 0 float sum -1", "8 2 float sum -1", "20 5 float sum -1"]);
    assert!(table.contains("# Out of bounds values : 0 OK"), "{table}");
}

#[test]
fn bad_arguments_exit_2_and_name_the_cause() {
    for (arguments, cause) in [
        ("-b 2M -e 1M", "above the largest"),
        ("-e 2T", "over the limit"),
        ("-b 1 -e 1G -i 1", "over 10000 sizes"),
        ("-i 0", "sizes must grow"),
        ("-b 12x", "12x"),
        ("-n 0", "iterations"),
        ("-d quad", "unknown type"),
        ("-o xor", "unknown operation"),
        ("-g 8", "--ranks"),
        ("-G 1000001", "graph launches"),
        ("-R 3", "local_register"),
        ("--average 3", "the mean over the ranks"),
        ("-T 60", "deadline"),
        ("--backend sim", "no times"),
    ] {
        refused(&mut ebbtide(&format!("all-reduce {arguments}")), cause);
    }
}
