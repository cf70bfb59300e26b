//! Builds the stand-in driver and the C programs, and runs programs under the library.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};
use std::sync::LazyLock;
use std::{env, fs};

/// The program linked with the driver, loading it, and as a plug-in that links it.
pub const KINDS: [&str; 3] = ["linked", "loaded", "plugin_host"];

/// Holds the driver and the programs.
pub static BUILT: LazyLock<PathBuf> = LazyLock::new(|| {
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("preload");
    fs::create_dir_all(&folder).unwrap();
    let compile = |output: &str, sources: &str, flags: &[&str]| {
        let sources = Path::new("tests/preload").join(sources);
        let files = match fs::read_dir(&sources) {
            Ok(entries) => entries.map(|entry| entry.unwrap().path()).collect(),
            Err(_) => vec![sources],
        };
        let mut cc = Command::new(env::var_os("CC").unwrap_or("cc".into()));
        cc.args(["-O1", "-Wall", "-Werror", "-pthread", "-fPIC", "-o"]).arg(folder.join(output));
        cc.args(files.iter().filter(|file| file.extension() == Some(OsStr::new("c"))));
        succeeds(cc.arg("-L").arg(&folder).args(flags).arg("-ldl"));
    };
    compile("libcuda.so.1", "driver", &["-shared", "-Wl,-soname,libcuda.so.1,-Bsymbolic"]);
    _ = std::os::unix::fs::symlink("libcuda.so.1", folder.join("libcuda.so"));
    compile("linked", "program", &["-lcuda"]);
    compile("loaded", "program", &["-DLOADED"]);
    compile("plugin.so", "program", &["-shared", "-lcuda"]);
    compile("plugin_host", "others/plugin_host.c", &["-DPLUGIN=\"plugin.so\""]);
    compile("wrapper.so", "others/wrapper.c", &["-shared"]);
    compile("bystander", "others/bystander.c", &[]);
    folder
});

pub fn library() -> PathBuf {
    let library = env::current_exe().unwrap().with_file_name("libebbtide_preload.so");
    assert!(library.exists(), "{} has not been built", library.display());
    library
}

/// `program` under the library, with these settings and this machine's own driver, if any.
pub fn preloaded(program: impl AsRef<OsStr>, settings: &str) -> Command {
    let mut command = Command::new(program);
    command.env("LD_PRELOAD", library()).env("EBBTIDE_CONF", settings);
    command
}

/// As [`preloaded`], on the stand-in driver.
pub fn on_stand_in(program: impl AsRef<Path>, settings: &str) -> Command {
    let mut command = preloaded(BUILT.join(program), settings);
    command.env("LD_LIBRARY_PATH", &*BUILT);
    command
}

/// Returns standard output and standard error.
pub fn succeeds(command: &mut Command) -> (String, String) {
    let Output { status, stdout, stderr } = command.output().unwrap();
    let [stdout, stderr] = [stdout, stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    assert!(status.success(), "{command:?}: {status}\n{stdout}\n{stderr}");
    (stdout, stderr)
}

/// The files in a folder, by name.
pub fn files_in(folder: &Path) -> Vec<PathBuf> {
    let mut files: Vec<_> =
        fs::read_dir(folder).unwrap().map(|file| file.unwrap().path()).collect();
    files.sort();
    files
}
