//! Sockets: accepting them, dropping those that stall, and closing them all in good order.

use std::io;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::server::graceful::GracefulShutdown;
use hyper_util::service::TowerToHyperService;
use tokio::net::{TcpListener, TcpStream};
use tokio::time::{sleep, timeout};

use crate::api;
use crate::state::App;

/// For a request's headers, and so for an idle connection. Clients' pools give theirs up sooner.
const IDLE_LIMIT: Duration = Duration::from_secs(120);
/// After a signal: first for answers to finish, and then for word of their end to get out.
const GRACE: Duration = Duration::from_millis(1500);

pub async fn serve(
    listener: std::net::TcpListener,
    app: Arc<App>,
    stop: impl Future<Output = ()>,
) -> io::Result<()> {
    // The usual soft limit, of a few hundred, is within reach of idle connections.
    if let Err(error) = shohin_platform::raise_file_limit() {
        log::warn!("cannot raise the limit on open files: {error}");
    }
    listener.set_nonblocking(true)?;
    let (listener, routes, open) =
        (TcpListener::from_std(listener)?, api::routes(&app), GracefulShutdown::new());
    let (mut http, mut stop) = (http1::Builder::new(), pin!(stop));
    http.timer(TokioTimer::new()).header_read_timeout(IDLE_LIMIT.min(app.settings.timeout));
    loop {
        let accepted = tokio::select! {
            biased;
            () = &mut stop => break,
            accepted = listener.accept() => accepted,
        };
        match accepted {
            Ok((socket, _)) => {
                tune(&socket, app.settings.timeout);
                tokio::spawn(open.watch(
                    http.serve_connection(TokioIo::new(socket), TowerToHyperService::new(routes.clone())),
                ));
            }
            Err(error) => {
                log::warn!("cannot accept a connection: {error}");
                sleep(Duration::from_millis(200)).await;
            }
        }
    }
    drop(listener);
    log::info!("shutting down");
    let mut closed = pin!(open.shutdown());
    if timeout(GRACE, &mut closed).await.is_err() {
        app.ending.send_replace(true);
        // A client that does not read is left.
        let _ = timeout(GRACE, closed).await;
    }
    Ok(())
}

/// Both fail only on a socket that has closed already.
fn tune(socket: &TcpStream, stall_limit: Duration) {
    // Without this a token can wait for the one before it to be acknowledged.
    let _ = socket.set_nodelay(true);
    let _ = shohin_platform::limit_stalls(socket, stall_limit);
}
