//! Output files that are written whole or not at all.

use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

/// Writes a file through a temporary one beside it, so that a failure leaves the old contents.
///
/// A link is followed. A device or a pipe, such as `/dev/stdout`, is written directly.
pub fn write_whole(
    path: impl AsRef<Path>,
    write: impl FnOnce(&mut dyn Write) -> io::Result<()>,
) -> io::Result<()> {
    let path = path.as_ref();
    let existing = fs::metadata(path).ok();
    let write_to = |file: &File| {
        let mut out = BufWriter::new(file);
        write(&mut out)?;
        out.flush()
    };
    if existing.as_ref().is_some_and(|existing| !existing.is_file()) {
        return write_to(&File::create(path)?);
    }
    let path = fs::canonicalize(path).or_else(|_| std::path::absolute(path))?;
    let folder = path.parent().unwrap_or(&path);
    // Checked first, so that the error does not name the temporary file.
    fs::metadata(folder)?;
    let permissions = existing.map_or(fs::Permissions::from_mode(0o666), |old| old.permissions());
    let temporary = tempfile::Builder::new()
        .prefix(".ebbtide-")
        .permissions(permissions)
        .tempfile_in(folder)?;
    write_to(temporary.as_file())?;
    temporary.persist(&path)?;
    Ok(())
}
