use std::io::{self, Write};

use flate2::write::GzEncoder;

use super::*;

fn lengths(text: &str) -> Result<Vec<usize>, String> {
    parse(&mut text.as_bytes(), usize::MAX).map(|tally| tally.lengths)
}

fn from_file(bytes: &[u8]) -> Result<Vec<usize>> {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, bytes).unwrap();
    read_requests(file.path())
}

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut out = GzEncoder::new(Vec::new(), flate2::Compression::fast());
    out.write_all(bytes).unwrap();
    out.finish().unwrap()
}

#[test]
fn every_way_of_saving_a_log_gives_the_same_lengths() {
    for text in [
        "TIMESTAMP,ContextTokens,GeneratedTokens\n1,4808,10\n2,31,8\n",
        "time;CONTEXT TOKENS\r\n0,5;4808,0\r\n;\r\n\r\n1,5;31",
        "Prompt tokens\n\n\"input_length\"\tnote\n 4 808 \t\"a\nb\"\n31\n",
        "sep=|\nid|prompt_len|\n1|4808|\nid|prompt_len|\n# a note\n2|31.00|\nTotal|4839|\n",
        "[draft] Monday's requests,,\rid,prompt_tokens\r1,\"4,808\"\r2,31\r",
        "4808\n3.1E+01\n",
        "prompt_size,input_tokens\n1,4808\n1,31\n",
        "Monday\r// a note\r{\"isl\": 4808}\r{\"isl\": 31}\r",
        "isl,prompt\n4808,\"a\0\n{\n}\"\n31,b\n",
        "usage.prompt_tokens\n4808\n31\n",
        "{\"input_length\": 4808, \"hash_ids\": [0]}\r\n\n{\"Input Length\": \"31\", \"x\": NaN}",
        "# a note\n{\"body\": {\"usage\": {\"prompt_tokens\": 4808}}}\n{\"prompt_len\": 31.0}\n",
        "{\"input_len\": 4808, \"prompt_len\": 4808}\n{\"isl\": 31, \"a\": {\"input_len\": 1}}\n",
    ] {
        assert_eq!(lengths(text), Ok(vec![4808, 31]), "{text}");
    }
}

#[test]
fn encodings_and_compression_do_not_matter() {
    for text in ["\u{feff}prompt_len\r\n450\r\n18\r\n", "\u{feff}{\"isl\": 450}\n{\"isl\": 18}"] {
        let little: Vec<u8> = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
        let big: Vec<u8> = text.encode_utf16().flat_map(u16::to_be_bytes).collect();
        let joined = [gzip(&little[..9]), gzip(&little[9..])].concat();
        for bytes in [text.as_bytes(), &little, &big, &gzip(text.as_bytes()), &joined] {
            assert_eq!(from_file(bytes).unwrap(), [450, 18], "{bytes:?}");
        }
    }
    assert_eq!(from_file(b"caf\xe9,prompt_len\n\xe9,7").unwrap(), [7]);
    assert_eq!(from_file(b"7").unwrap(), [7]);
}

#[test]
fn a_file_that_is_cut_off_or_not_text_is_called_that() {
    let whole = gzip(b"prompt_len\n450\n18\n");
    for (bytes, cause) in
        [(&whole[..whole.len() - 12], "cut off"), (b"PK\x03\x04\x14\0", "not text")]
    {
        let error = from_file(bytes).unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
fn failed_requests_are_skipped_and_counted() {
    for text in [
        "Request tokens,Response tokens\r\n610,41\r\n\r\n0,0\r\n305,0\r\n0,0\r\n9,9\r\n0,0\r\n",
        "{\"isl\": 610}\n\n\n{\"isl\": null}\n{\"isl\": 305}\n{\"error\": 1}\n{\"isl\": 9}\n{}",
    ] {
        let tally = parse(&mut text.as_bytes(), 3).unwrap();
        let read = (tally.lengths, tally.skipped, tally.first_skipped_line);
        assert_eq!(read, (vec![610, 305, 9], 2, 4), "{text}");
    }
}

#[test]
fn a_log_is_read_only_as_far_as_needed() {
    for (header, row) in [("ContextTokens\n", "2162\n"), ("", "{\"input_length\": 2162}\n")] {
        let text = header.to_owned() + &row.repeat(100_000);
        let mut unread = text.as_bytes();
        assert_eq!(parse(&mut unread, 16).unwrap().lengths, [2162; 16]);
        assert_eq!((text.len() - unread.len()) as u64, START_BYTES);
    }
}

#[test]
fn an_endless_row_is_refused() {
    let mut text = "{\"isl\": 1}\n".as_bytes().chain(io::repeat(b'7'));
    assert!(parse(&mut text, 2).unwrap_err().contains("64 MiB with no request"));
}

#[test]
fn an_unclear_log_names_the_cause() {
    for (text, cause) in [
        ("", "no request"),
        ("a,b\n1,2\n", "no column holds prompt lengths"),
        ("prompt_tokens,input_tokens\n1,2\n", "both \"prompt_tokens\" and \"input_tokens\""),
        ("id;prompt_tokens\n\n1;4.000\n", "line 3: the prompt length \"4.000\""),
        ("id,prompt_tokens\r1,4,808\r", "line 2: 3 fields"),
        ("id,prompt_tokens\r\n1,\r\n", "line 2: the prompt length \"\""),
        ("prompt_tokens\n5\n-5\n", "line 3"),
        ("prompt_tokens\n4.81E+03\n", "line 2"),
        ("prompt_tokens\n0\n", "zero tokens"),
        ("{\"a\": 1}\n", "no key holds prompt lengths"),
        ("{\"isl\": 1}\n{\"isl\": 1.5}\n", "line 2: the prompt length 1.5"),
        ("{\"input_len\": 1, \"prompt_len\": 2}", "both \"input_len\" and \"prompt_len\""),
        ("{\"isl\": 1}\n{\"isl\"", "line 2: not JSON"),
        ("[{\"isl\": 1}]", "one object on each line"),
        ("[\n  {\"isl\": 1}\n]", "one object on each line"),
    ] {
        let error = lengths(text).unwrap_err();
        assert!(error.contains(cause), "{text:?}: {error}");
    }
}
