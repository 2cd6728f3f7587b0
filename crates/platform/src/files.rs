//! Files and folders.

use std::fs::{DirBuilder, File, Permissions};
use std::io;
#[cfg(unix)]
use std::os::unix::fs::{DirBuilderExt, FileExt, PermissionsExt};
use std::path::{Path, PathBuf};

/// Where Hugging Face's tools look for caches, on every system.
pub fn cache_home() -> PathBuf {
    let chosen = std::env::var_os("XDG_CACHE_HOME").filter(|path| !path.is_empty());
    chosen.map_or_else(|| std::env::home_dir().unwrap_or_default().join(".cache"), PathBuf::from)
}

/// Fills `out` from `offset` on, while other threads may be doing likewise. It may move the file's position.
pub fn read_at(file: &File, mut offset: u64, mut out: &mut [u8]) -> io::Result<()> {
    while !out.is_empty() {
        match read_some(file, offset, out) {
            Ok(0) => return Err(io::ErrorKind::UnexpectedEof.into()),
            Ok(read) => (offset, out) = (offset + read as u64, &mut out[read..]),
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            Err(error) => return Err(error),
        }
    }
    Ok(())
}

#[cfg(unix)]
fn read_some(file: &File, offset: u64, out: &mut [u8]) -> io::Result<usize> {
    file.read_at(out, offset)
}

#[cfg(windows)]
fn read_some(file: &File, offset: u64, out: &mut [u8]) -> io::Result<usize> {
    std::os::windows::fs::FileExt::seek_read(file, out, offset)
}

#[cfg(not(any(unix, windows)))]
fn read_some(_: &File, _: u64, _: &mut [u8]) -> io::Result<usize> {
    Err(io::ErrorKind::Unsupported.into())
}

/// Makes a symbolic link to a file. Windows allows that only in Developer Mode, and some file systems never do.
#[cfg_attr(not(any(unix, windows)), expect(unused_variables, reason = "there are no files"))]
pub fn link(target: &Path, path: &Path) -> io::Result<()> {
    #[cfg(unix)]
    return std::os::unix::fs::symlink(target, path);
    #[cfg(windows)]
    return std::os::windows::fs::symlink_file(target, path);
    #[cfg(not(any(unix, windows)))]
    Err(io::ErrorKind::Unsupported.into())
}

/// Makes a folder and its parents for this user alone. On Windows it has the rights of the folder that it is in.
pub fn create_private_folder(path: &Path) -> io::Result<()> {
    let mut builder = DirBuilder::new();
    #[cfg(unix)]
    builder.mode(0o700);
    builder.recursive(true).create(path)
}

/// Whether other users are known to be allowed to.
#[cfg_attr(not(unix), expect(unused_variables, reason = "only Unix has modes"))]
pub fn others_can_write(permissions: &Permissions) -> bool {
    #[cfg(unix)]
    return permissions.mode() & 0o022 != 0;
    #[cfg(not(unix))]
    false
}

/// What to ask for so that a temporary file is like any other that the user makes.
pub fn ordinary_permissions() -> Option<Permissions> {
    #[cfg(unix)]
    return Some(Permissions::from_mode(0o666));
    #[cfg(not(unix))]
    None
}
