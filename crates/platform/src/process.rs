//! Signals and sockets.

use std::io;
use std::time::Duration;

use tokio::net::TcpStream;

/// Calls `handler` on another thread at each Ctrl-C. A process can have only one.
pub fn on_interrupt(handler: impl FnMut() + Send + 'static) -> io::Result<()> {
    ctrlc::set_handler(handler).map_err(io::Error::other)
}

/// Calls `handler` on another thread once the process is [told to stop](told_to_stop).
pub fn on_stop(handler: impl FnOnce() + Send + 'static) -> io::Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_io().build()?;
    let wait = move || {
        runtime.block_on(told_to_stop());
        handler();
    };
    std::thread::Builder::new().name("shohin-signals".to_owned()).spawn(wait).map(drop)
}

/// Waits for Ctrl-C or SIGTERM; on Windows, for Ctrl-C, Ctrl-Break or the closing of the console.
pub async fn told_to_stop() {
    tokio::select! {
        Some(()) = terminated() => {}
        Ok(()) = tokio::signal::ctrl_c() => {}
        else => std::future::pending().await,
    }
}

#[cfg(unix)]
async fn terminated() -> Option<()> {
    tokio::signal::unix::signal(tokio::signal::unix::SignalKind::terminate()).ok()?.recv().await
}

#[cfg(windows)]
async fn terminated() -> Option<()> {
    use tokio::signal::windows::{ctrl_break, ctrl_close};
    let (mut broken, mut closed) = (ctrl_break().ok()?, ctrl_close().ok()?);
    tokio::select! {
        signal = broken.recv() => signal,
        signal = closed.recv() => signal,
    }
}

/// Allows as many open files as may be. Windows has no such limit.
pub fn raise_file_limit() -> io::Result<()> {
    rlimit::increase_nofile_limit(u64::MAX).map(drop)
}

/// On Linux, closes a connection whose peer has taken nothing for `limit`. Other systems go by their own timers.
#[cfg_attr(not(target_os = "linux"), expect(unused_variables, reason = "only Linux has the option"))]
pub fn limit_stalls(socket: &TcpStream, limit: Duration) -> io::Result<()> {
    #[cfg(target_os = "linux")]
    socket2::SockRef::from(socket).set_tcp_user_timeout(Some(limit))?;
    Ok(())
}
