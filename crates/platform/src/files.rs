//! Files and folders.

use std::fs::{DirBuilder, File, Permissions};
use std::io;
#[cfg(unix)]
use std::os::unix::fs::{DirBuilderExt, FileExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

/// Where Hugging Face's tools look for caches, on every system.
pub fn cache_home() -> PathBuf {
    path_variable("XDG_CACHE_HOME").unwrap_or_else(|| std::env::home_dir().unwrap_or_default().join(".cache"))
}

/// The path in an environment variable, unless that is empty. As in Hugging Face's tools, `~` and `$NAME` are expanded,
/// since no shell has done so for a value from a `.env` file or a Dockerfile.
pub fn path_variable(name: &str) -> Option<PathBuf> {
    let path = std::env::var_os(name).filter(|path| !path.is_empty())?;
    let expanded = path
        .to_str()
        .map(|text| shellexpand::env_with_context_no_errors(text, |name| std::env::var(name).ok()));
    Some(expand_home(expanded.map_or_else(|| PathBuf::from(&path), |text| PathBuf::from(&*text))))
}

/// Replaces a leading `~` with the home folder.
pub fn expand_home(path: PathBuf) -> PathBuf {
    match (path.strip_prefix("~"), std::env::home_dir()) {
        (Ok(rest), Some(home)) => home.join(rest),
        _ => path,
    }
}

/// Fills `out` from `offset` on. Several threads may read one file at once. The file's position may change.
pub fn read_at(file: &File, mut offset: u64, mut out: &mut [u8]) -> io::Result<()> {
    while !out.is_empty() {
        match read_some(file, offset, out) {
            Ok(0) => return Err(io::ErrorKind::UnexpectedEof.into()),
            Ok(read) => {
                offset += read as u64;
                out = &mut out[read..];
            }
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

/// A text that changes whenever a file is written or replaced. On Unix that holds even if its time is then set back.
pub fn file_version(path: &Path) -> io::Result<String> {
    let file = path.metadata()?;
    #[cfg(unix)]
    let change = (file.ino(), file.ctime(), file.ctime_nsec());
    #[cfg(not(unix))]
    let change = file.created().ok();
    Ok(format!("{} {:?} {change:?}", file.len(), file.modified()?))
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

/// Creates a folder and its parents, accessible to this user alone. On Windows it inherits its parent's permissions.
pub fn create_private_folder(path: &Path) -> io::Result<()> {
    let mut builder = DirBuilder::new();
    #[cfg(unix)]
    builder.mode(0o700);
    builder.recursive(true).create(path)
}

/// Whether these permissions let other users write. Always false on systems without Unix modes.
#[cfg_attr(not(unix), expect(unused_variables, reason = "only Unix has modes"))]
pub fn others_can_write(permissions: &Permissions) -> bool {
    #[cfg(unix)]
    return permissions.mode() & 0o022 != 0;
    #[cfg(not(unix))]
    false
}

/// The permissions of an ordinary new file, before the umask. A temporary file is otherwise private to its owner.
pub fn ordinary_permissions() -> Option<Permissions> {
    #[cfg(unix)]
    return Some(Permissions::from_mode(0o666));
    #[cfg(not(unix))]
    None
}
