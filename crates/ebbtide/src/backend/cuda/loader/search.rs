//! Folders that the system's loader does not search.

use std::env;
use std::path::{Path, PathBuf};

/// Relative entries are ignored here: the working directory must not decide what code runs.
fn paths_in(variable: &str) -> Vec<PathBuf> {
    let list = env::var_os(variable).unwrap_or_default();
    env::split_paths(&list).filter(|path| path.is_absolute()).collect()
}

/// The folders that the operator named.
pub(super) fn chosen_folders() -> Vec<PathBuf> {
    let list = env::var_os("EBBTIDE_LIBRARY_PATH").unwrap_or_default();
    env::split_paths(&list).filter_map(|path| std::path::absolute(path).ok()).collect()
}

/// Toolkits and pip wheels, those that the environment points to first.
pub(super) fn usual_folders() -> Vec<PathBuf> {
    let (on_path, user) = (paths_in("PATH"), paths_in("HOME"));
    let guesses = (on_path.iter().filter_map(|bin| Some(bin.parent()?.into())))
        .chain(user.iter().map(|home| home.join(".local")))
        .chain(["/usr/local/cuda", "/opt/cuda"].map(PathBuf::from));
    named_folders().into_iter().chain(guesses.flat_map(folders_under)).collect()
}

/// Those of a toolkit or a Python environment that a variable names.
fn named_folders() -> Vec<PathBuf> {
    let wheels = paths_in("PYTHONPATH").into_iter().flat_map(|packages| wheel_folders(&packages));
    let prefixes = ["CUDA_HOME", "CUDA_PATH", "VIRTUAL_ENV", "CONDA_PREFIX"].map(paths_in);
    wheels.chain(prefixes.into_iter().flatten().flat_map(folders_under)).collect()
}

/// Whether nothing but a guess led to `file`. A bare name is left to the system's loader.
pub(super) fn is_guessed(file: &Path) -> bool {
    file.is_absolute() && !named_folders().iter().any(|named| file.parent() == Some(named))
}

fn folders_under(prefix: PathBuf) -> Vec<PathBuf> {
    let mut folders = Vec::from(["lib64", "lib"].map(|name| prefix.join(name)));
    for python in children(&prefix.join("lib"), "python3") {
        for packages in ["site-packages", "dist-packages"] {
            folders.extend(wheel_folders(&python.join(packages)));
        }
    }
    folders
}

fn wheel_folders(packages: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    children(&packages.join("nvidia"), "").map(|wheel| wheel.join("lib"))
}

/// What `folder` holds whose name starts with `prefix`, in order of name.
pub(super) fn children(folder: &Path, prefix: &str) -> impl Iterator<Item = PathBuf> + use<> {
    let mut found: Vec<_> = (folder.read_dir().into_iter().flatten().flatten())
        .filter(|child| child.file_name().to_string_lossy().starts_with(prefix))
        .map(|child| child.path())
        .collect();
    found.sort();
    found.into_iter()
}
