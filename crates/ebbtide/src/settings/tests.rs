use std::time::Instant;

use super::*;

fn read(text: &str) -> Result<Settings> {
    Settings::default().under(text)
}

fn refusal(text: &str) -> String {
    match read(text) {
        Err(Error::Setting(message)) => message,
        other => panic!("{text:?} gave {other:?}"),
    }
}

fn as_text(settings: &Settings) -> String {
    let items = settings.entries().into_iter();
    let items: Vec<_> = items.map(|e| format!("{}:{}", e.key, e.value)).collect();
    items.join(",")
}

#[test]
fn every_key_reaches_its_field() {
    let s = read(
        " limit : 70GiB, reserve:1.5G,page_size:8M,pending_budget:OFF,round_to:512,,\
         roundup_power2_divisions:4,idle_release:1.5s,deadline:2m,join_deadline:500ms,\
         shutdown_deadline:1h,check_collectives:True,headroom:0,snapshots: /tmp/my run,\n",
    )
    .unwrap();
    assert_eq!((s.limit, s.reserve), (Some(70 * GIB), 1536 * MIB));
    assert_eq!((s.page_size, s.pending_budget), (Some(8 * MIB), None));
    assert_eq!((s.round_to, s.roundup_power2_divisions), (512, Some(4)));
    assert_eq!(s.idle_release, Some(Duration::from_millis(1500)));
    let deadlines = [s.deadline, s.join_deadline, s.shutdown_deadline];
    assert_eq!(deadlines.map(|d| d.as_millis()), [120_000, 500, 3_600_000]);
    assert_eq!((s.check_collectives, s.headroom), (true, 0));
    assert_eq!(s.snapshots(), Some(Path::new("/tmp/my run")));
}

#[test]
fn the_environment_overrides_the_builder_and_each_value_names_its_source() {
    let mut settings = Settings::default();
    settings.set("limit", "1G").unwrap();
    settings.set("reserve", "4M").unwrap();
    let entries = settings.under("limit:3G,limit:2G").unwrap().entries();
    let shown: Vec<_> = entries.iter().map(|e| (e.key, &*e.value, e.source)).collect();
    assert_eq!(
        shown[..3],
        [
            ("limit", "2GiB", SettingSource::Environment),
            ("reserve", "4MiB", SettingSource::Builder),
            ("page_size", "auto", SettingSource::Default),
        ]
    );
}

#[test]
fn an_unknown_key_suggests_the_nearest() {
    for (wrong, right) in [
        ("limt", "limit"),
        ("LIMIT", "limit"),
        ("page-size", "page_size"),
        ("pendingbudget", "pending_budget"),
        ("roundup_power2_division", "roundup_power2_divisions"),
        ("timeout", "deadline"),
    ] {
        let message = refusal(&format!("{wrong}:1"));
        assert!(message.starts_with("EBBTIDE_CONF: unknown setting"), "{message}");
        assert!(message.ends_with(&format!("did you mean `{right}`?")), "{message}");
    }
    assert!(refusal("zzz:1").contains("the settings are limit, reserve,"));
}

#[test]
fn a_bad_value_says_what_is_expected() {
    for (text, advice) in [
        ("limit:lots", "70GiB"),
        ("limit:-1", "70GiB"),
        ("limit:0.9", "from 2MiB"),
        ("limit:", "70GiB"),
        ("reserve:99999999999999999999", "at most 1PiB"),
        ("page_size:3M", "multiple of 2MiB"),
        ("page_size:0", "multiple of 2MiB"),
        ("round_to:128", "from 256"),
        ("round_to:768", "power of two"),
        ("round_to:4M", "to 2MiB"),
        ("roundup_power2_divisions:3", "power of two"),
        ("roundup_power2_divisions:[256:1,512:2]", "one power of two"),
        ("deadline:30", "30s"),
        ("deadline:0s", "from 1ms"),
        ("deadline:NaNs", "from 1ms"),
        ("deadline:366d", "to 365d"),
        ("check_collectives:maybe", "`true` or `false`"),
        ("snapshots:", "a folder"),
        ("snapshots:caf\u{fffd}", "a folder"),
        ("limit=1G", "key:value"),
        ("limit:1G;reserve:4M", "comma"),
        ("limit:1G,reserve:2G", "`reserve` (2GiB) is more than `limit` (1GiB)"),
        ("limit:4M,page_size:8M", "`page_size` (8MiB) is more than"),
    ] {
        let message = refusal(text);
        assert!(message.contains(advice), "{text}: {message}");
    }
}

#[test]
fn a_refused_value_changes_nothing() {
    let mut settings = Settings::default();
    assert!(settings.set("round_to", "3").is_err());
    assert_eq!(settings.entries(), Settings::default().entries());
}

#[test]
fn size_suffixes_are_binary() {
    for text in ["512M", "512m", "512MB", "512 MiB", "0.5G", "536870912"] {
        assert_eq!(parse_size(text).unwrap(), 512 * MIB, "{text}");
    }
    assert!(parse_size("16E").unwrap_err().to_string().contains("too large"));
}

#[test]
fn a_misspelt_variable_gets_a_warning_and_others_do_not() {
    let warn = |name: &str| environment::misspelt([name.into()].into_iter());
    for (wrong, right) in [
        ("CUDA_EBBTIDE_CONF", "EBBTIDE_CONF"),
        ("EBBTIDE_CONFIG", "EBBTIDE_CONF"),
        ("EBTIDE_CONF", "EBBTIDE_CONF"),
        ("ebbtide_conf", "EBBTIDE_CONF"),
        ("EBBTIDE_LIB_PATH", "EBBTIDE_LIBRARY_PATH"),
        ("EBBTIDE_LIMIT", "EBBTIDE_CONF=limit:..."),
    ] {
        assert_eq!(warn(wrong), [format!("{wrong:?} is ignored; did you mean {right}?")]);
    }
    for name in ["EBBTIDE_CONF", "EBBTIDE_RANK", "PYTORCH_CUDA_ALLOC_CONF", "PATH"] {
        assert_eq!(warn(name), [""; 0], "{name}");
    }
}

#[test]
fn random_text_gives_valid_settings_that_read_back_or_a_short_clean_error() {
    const PIECES: [&str; 28] = [
        "0",
        "1",
        "2",
        "4",
        "256",
        "512",
        "18446744073709551615",
        ".",
        "-",
        "e",
        "e99",
        "K",
        "M",
        "GiB",
        "E",
        "s",
        "ms",
        "d",
        "off",
        "auto",
        "true",
        "inf",
        ":",
        ",",
        " ",
        "\n",
        "\u{1b}",
        "é",
    ];
    let mut state = 0x9e37_79b9_7f4a_7c15_u64;
    let mut below = |bound: usize| {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        (state >> 33) as usize % bound
    };
    let mut accepted = 0;
    for _ in 0..20_000 {
        let mut text = format!("{}:", KEYS[below(KEYS.len())].name);
        let pieces = if below(100) == 0 { 200 } else { 1 + below(3) };
        text.extend((0..pieces).map(|_| PIECES[below(PIECES.len())]));
        match read(&text) {
            Ok(s) => {
                accepted += 1;
                assert!(s.round_to.is_power_of_two() && s.round_to >= 256, "{text:?}");
                assert!(s.page_size.is_none_or(|p| p > 0 && p % (2 * MIB) == 0));
                let longest = s.deadline + s.join_deadline + s.shutdown_deadline;
                assert!(Instant::now().checked_add(longest).is_some(), "{text:?}");
                assert_eq!(as_text(&read(&as_text(&s)).unwrap()), as_text(&s));
            }
            Err(error) => {
                let message = error.to_string();
                assert!(message.len() < 700 && !message.contains(char::is_control));
            }
        }
    }
    assert!(accepted > 500, "only {accepted} texts were valid");
}

#[test]
fn a_key_of_pytorch_is_named_as_such_with_what_to_do() {
    for (text, advice) in [
        ("expandable_segments:True", "leave it out"),
        ("Max_Split_Size_MB:128", "leave it out"),
        ("expandable_segment:True", "`expandable_segments`"),
        ("limit:1G,garbage_collection_threshold:0.8", "use `idle_release`"),
        ("per_process_memory_fraction:0.5", "use `limit`"),
        ("large_segment_size_mb:32", "use `page_size`"),
        ("backend:cudaMallocAsync", "--backend"),
        ("pinned_num_register_threads:8", "PYTORCH_CUDA_ALLOC_CONF"),
        ("roundup_power2_divisions:[256:1,>:2]", "one power of two"),
    ] {
        let message = refusal(text);
        assert!(message.contains("PyTorch's") && message.contains(advice), "{text}: {message}");
    }
    assert!(!refusal("limt:1G").contains("PyTorch"));
}

#[test]
fn a_small_size_with_no_unit_is_bytes_and_gets_a_warning() {
    let settings = read("headroom:512").unwrap();
    assert_eq!(settings.headroom, 512);
    let warning = "`headroom` is \"512\", which counts as bytes; add a unit, as in 512MiB or 512B";
    assert_eq!(settings.warnings(), [warning]);
    for text in ["reserve:8", "reserve:0.1", "pending_budget: 32", "headroom:81920"] {
        assert_eq!(read(text).unwrap().warnings().len(), 1, "{text}");
    }
}

#[test]
fn a_size_that_can_only_mean_bytes_gets_no_warning() {
    for text in [
        "headroom:0",
        "headroom:512B",
        "headroom:1048576",
        "limit:75161927680",
        "round_to:512",
        "snapshots:7",
        "roundup_power2_divisions:4,check_collectives:1",
    ] {
        assert_eq!(read(text).unwrap().warnings(), [""; 0], "{text}");
    }
}

#[test]
fn a_warning_lasts_as_long_as_its_value() {
    let mut settings = Settings::default();
    settings.set("headroom", "512").unwrap();
    assert_eq!(settings.clone().under("reserve:2M").unwrap().warnings().len(), 1);
    assert_eq!(settings.under("headroom:512M").unwrap().warnings(), [""; 0]);
}
