//! Output files that are written whole or not at all.

use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use tempfile::NamedTempFile;

/// Writes a file through a temporary one beside it, so that a failure leaves the old contents.
///
/// A link is followed. A device or a pipe, such as `/dev/stdout`, is written directly.
pub fn write_whole(
    path: impl AsRef<Path>,
    write: impl FnOnce(&mut dyn Write) -> io::Result<()>,
) -> io::Result<()> {
    let path = path.as_ref();
    let write_to = |file: &File| {
        let mut out = BufWriter::new(file);
        write(&mut out)?;
        out.flush()
    };
    let Some((temporary, target)) = stage(path)? else {
        return write_to(&File::create(path)?);
    };
    write_to(temporary.as_file())?;
    temporary.persist(target)?;
    Ok(())
}

/// Says why [`write_whole`] could not start on `path`, and changes nothing.
pub fn check_writable(path: impl AsRef<Path>) -> io::Result<()> {
    stage(path.as_ref()).map(drop)
}

/// The temporary file, and the path that it will take. `None` for a device or a pipe.
fn stage(path: &Path) -> io::Result<Option<(NamedTempFile, PathBuf)>> {
    let permissions = match fs::metadata(path) {
        Ok(old) if old.is_dir() => return Err(io::ErrorKind::IsADirectory.into()),
        Ok(old) if !old.is_file() => return Ok(None),
        // A rename would replace even a file that its owner has protected.
        Ok(old) => File::options().write(true).open(path).map(|_| old.permissions())?,
        Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error),
        Err(_) if path.as_os_str().as_encoded_bytes().ends_with(b"/") => {
            return Err(io::ErrorKind::IsADirectory.into());
        }
        Err(_) => fs::Permissions::from_mode(0o666),
    };
    let target = fs::canonicalize(path).or_else(|_| std::path::absolute(path))?;
    // Opened here, since tempfile's own errors would name the temporary file.
    let create = |path: &Path| {
        File::options().write(true).create_new(true).mode(permissions.mode()).open(path)
    };
    let folder = target.parent().unwrap_or(&target);
    let temporary = tempfile::Builder::new().prefix(".ebbtide-").make_in(folder, create)?;
    Ok(Some((temporary, target)))
}
