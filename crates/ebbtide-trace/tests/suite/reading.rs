//! What the reader takes, and what it refuses.

use ebbtide_trace::{Error, Recording, write_whole};
use serde_json::json;

use crate::job::pickle;
use crate::{fixture, fixture_path, json_of, unzipped};

fn refusal(bytes: &[u8]) -> String {
    Recording::read(bytes).unwrap_err().to_string()
}

#[test]
fn every_protocol_and_either_compression_gives_the_same_answer() {
    let expected = json_of(&fixture("never_waited"));
    assert_eq!(json_of(&Recording::read(&unzipped("never_waited")[..]).unwrap()), expected);
    for protocol in [2, 3, 5] {
        assert_eq!(json_of(&fixture(&format!("never_waited.protocol{protocol}"))), expected);
    }
}

#[test]
fn a_file_cut_anywhere_is_called_cut_off() {
    for whole in [unzipped("healthy"), std::fs::read(fixture_path("healthy")).unwrap()] {
        for length in (2..whole.len()).rev().step_by(37) {
            let result = Recording::read(&whole[..length]);
            assert!(matches!(result, Err(Error::CutOff)), "at {length}: {:?}", result.err());
        }
    }
}

#[test]
fn a_wrong_gzip_checksum_is_noticed() {
    let mut file = std::fs::read(fixture_path("healthy")).unwrap();
    let checksum = file.len() - 8;
    file[checksum] ^= 1;
    assert!(refusal(&file).contains("checksum"));
}

#[test]
fn a_pickle_that_would_run_code_is_refused() {
    assert!(
        refusal(b"\x80\x02cbuiltins\nprint\n)R.")
            .contains("would run code when loaded (opcode GLOBAL)")
    );
    for opcode in b"\x93Rbio\x81\x92\x82\x83\x84PQ" {
        let result = Recording::read(&[0x80, 4, b'N', b'N', *opcode, b'.'][..]);
        assert!(matches!(result, Err(Error::RunsCode(_))), "{opcode:#x}");
    }
}

#[test]
fn other_kinds_of_file_are_named() {
    for (bytes, cause) in [
        (&b""[..], "empty"),
        (b"{\"segments\": []}", "JSON"),
        (b"PK\x03\x04", "zip"),
        (b"\x80\x06N.", "protocol 6"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"hello", "not a pickle"),
        (&pickle(&json!([1, 2])), "segments"),
        (&pickle(&json!({"weights": 1})), "segments"),
    ] {
        let message = refusal(bytes);
        assert!(
            message.starts_with("not a memory snapshot") && message.contains(cause),
            "{message}"
        );
    }
}

#[test]
fn a_bad_field_is_named_with_its_place() {
    let history = |event| json!({"device_traces": [[], [{"action": "snapshot"}, event]]});
    for (snapshot, cause) in [
        (history(json!({"action": "alloc", "addr": 1})), "device_traces[1][1]: `size` is missing"),
        (history(json!({"action": "alloc", "addr": 1, "size": -1})), "`size` is not an integer"),
        (history(json!({"action": "alloc", "addr": 1, "size": u64::MAX})), "add up"),
        (json!({"segments": 3}), "`segments` is not a list"),
        (
            json!({"segments": [{"address": 0, "total_size": 1, "blocks": [7]}]}),
            "segments[0]: blocks[0]",
        ),
        (json!({"segments": [], "ebbtide": {"version": 2}}), "format version 2"),
    ] {
        let message = refusal(&pickle(&snapshot));
        assert!(message.contains(cause), "{message}");
    }
}

#[test]
fn nesting_strings_and_memo_indices_are_bounded() {
    let start = |rest: &[u8]| [b"\x80\x04", rest].concat();
    assert!(refusal(&start(&b"](".repeat(100))).contains("limit of 64 levels"));
    assert!(refusal(&start(b"\x8d\0\0\0\0\0\x01\0\0")).contains("limit of 16 MiB"));
    assert!(refusal(&start(b"X\x01\0\0\x01")).contains("a string of 16,777,217 bytes"));
    assert!(refusal(&start(b"Nr\xff\xff\xff\xff.")).contains("memo index"));
    // Nesting without marks, and a list that holds itself, cost no stack.
    assert!(
        refusal(&start(&[b"N", &[0x85; 200_000][..], b"."].concat()))
            .contains("not a memory snapshot")
    );
    assert!(refusal(&start(b"]\x94h\0a.")).contains("not a memory snapshot"));
}

#[test]
fn sharing_cannot_multiply_the_work() {
    let shared = |value: &[u8], memo: u8| {
        [b"](", value, &[b'q', memo], &[b'h', memo].repeat(2000), b"e"].concat()
    };
    let history = shared(b"}\x8c\x06action\x8c\x01?s", 0);
    let bomb = [b"\x80\x04}\x8c\x0ddevice_traces", &shared(&history, 1)[..], b"s."].concat();
    assert!(refusal(&bomb).contains("shared values expand"));
}

#[test]
fn an_oversized_file_is_refused_unread() {
    let sparse = tempfile::NamedTempFile::new().unwrap();
    sparse.as_file().set_len(5 << 30).unwrap();
    assert!(Recording::open(sparse.path()).unwrap_err().to_string().contains("limit is 4 GiB"));
}

#[test]
fn a_failed_write_leaves_the_old_file_and_nothing_else() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("report");
    write_whole(&path, |out| out.write_all(b"old")).unwrap();
    write_whole(&path, |out| {
        out.write_all(b"new").and(Err(std::io::ErrorKind::StorageFull.into()))
    })
    .unwrap_err();
    assert_eq!(std::fs::read(&path).unwrap(), b"old");
    assert_eq!(folder.path().read_dir().unwrap().count(), 1);
}
