//! Signals and sockets.

use std::future::poll_fn;
use std::io;
use std::task::Poll;
use std::time::Duration;

use tokio::net::TcpStream;

/// Calls `handler` on another thread at each Ctrl-C. A process can install only one such handler.
pub fn on_interrupt(handler: impl FnMut() + Send + 'static) -> io::Result<()> {
    ctrlc::set_handler(handler).map_err(io::Error::other)
}

/// Calls `handler` on another thread at the first [`told_to_stop`] after this returns.
pub fn on_stop(handler: impl FnOnce() + Send + 'static) -> io::Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_io().build()?;
    let mut signal = Box::pin(told_to_stop());
    // The first poll installs the signal handlers, so it happens here and not later on the other thread.
    let has_come = runtime.block_on(poll_fn(|context| Poll::Ready(signal.as_mut().poll(context).is_ready())));
    let wait = move || {
        if !has_come {
            runtime.block_on(signal);
        }
        handler();
    };
    std::thread::Builder::new().name("shohin-signals".to_owned()).spawn(wait).map(drop)
}

/// Waits for Ctrl-C, SIGTERM or SIGHUP; on Windows, for Ctrl-C, Ctrl-Break or the closing of the console.
pub async fn told_to_stop() {
    tokio::select! {
        Some(()) = terminated() => {}
        Ok(()) = tokio::signal::ctrl_c() => {}
        else => std::future::pending().await,
    }
}

#[cfg(unix)]
async fn terminated() -> Option<()> {
    use tokio::signal::unix::{SignalKind, signal};
    let mut terminated = signal(SignalKind::terminate()).ok()?;
    if ignores_hangups() {
        return terminated.recv().await;
    }
    let mut hung_up = signal(SignalKind::hangup()).ok()?;
    tokio::select! {
        signal = terminated.recv() => signal,
        signal = hung_up.recv() => signal,
    }
}

/// Whether SIGHUP is ignored, as under `nohup`, which installing a handler would undo. Safe Rust cannot query the
/// setting, but a child process inherits it, and shows it by surviving the signal.
#[cfg(unix)]
fn ignores_hangups() -> bool {
    let shell = std::process::Command::new("/bin/sh").args(["-c", "kill -HUP $$"]).output();
    shell.is_ok_and(|shell| shell.status.success())
}

#[cfg(windows)]
async fn terminated() -> Option<()> {
    use tokio::signal::windows::{ctrl_break, ctrl_close};
    let mut broken = ctrl_break().ok()?;
    let mut closed = ctrl_close().ok()?;
    tokio::select! {
        signal = broken.recv() => signal,
        signal = closed.recv() => signal,
    }
}

/// Raises the limit on open files as far as is allowed, and returns the new limit. Windows has no such limit.
pub fn raise_file_limit() -> io::Result<usize> {
    rlimit::increase_nofile_limit(u64::MAX).map(|files| files.try_into().unwrap_or(usize::MAX))
}

/// On Linux, closes the connection if its peer accepts no data for `limit`. Other systems use their own timeouts.
#[cfg_attr(not(target_os = "linux"), expect(unused_variables, reason = "only Linux has the option"))]
pub fn limit_stalls(socket: &TcpStream, limit: Duration) -> io::Result<()> {
    #[cfg(target_os = "linux")]
    socket2::SockRef::from(socket).set_tcp_user_timeout(Some(limit))?;
    Ok(())
}
