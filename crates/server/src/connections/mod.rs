//! Sockets: accepting them, dropping those that stall, and closing them all in good order.

mod connection;
mod registry;
mod socket;

use std::convert::Infallible;
use std::io;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::response::{IntoResponse, Response};
use hyper::Request;
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::server::graceful::GracefulShutdown;
use hyper_util::service::TowerToHyperService;
use tokio::net::{TcpListener, TcpStream};
use tokio::time::{sleep, timeout};

pub use self::connection::{BusyGuard, Connection, Lease};
use self::registry::Registry;
use self::socket::WatchedSocket;
use crate::state::App;
use crate::{api, error};

/// How long to wait for a request's headers, and so how long a connection may stay idle. Clients close theirs sooner.
const IDLE_LIMIT: Duration = Duration::from_secs(120);
/// At shutdown, answers get this long to finish, and then as long again for their last event to be sent.
const GRACE: Duration = Duration::from_millis(1500);
/// Each connection may hold a buffer of [`BUFFER_BYTES`], which no request is charged for.
const MAX_CONNECTIONS: usize = 2048;
/// A connection's read buffer, which is also the limit on a request's headers.
const BUFFER_BYTES: usize = 64 << 10;
/// File descriptors that are kept from sockets, for the model's files and the cache on disk.
const RESERVED_FILES: usize = 64;
/// The pause between two tries to make room for a new connection.
const FULL_PAUSE: Duration = Duration::from_millis(20);

pub async fn serve(
    listener: std::net::TcpListener,
    app: Arc<App>,
    stop: impl Future<Output = ()>,
) -> io::Result<()> {
    let max_connections = connection_limit();
    listener.set_nonblocking(true)?;
    let listener = TcpListener::from_std(listener)?;
    let routes = api::routes(&app);
    let registry = Registry::new(app.config.request_bytes);
    let open = GracefulShutdown::new();
    let mut http = http1::Builder::new();
    http.timer(TokioTimer::new())
        .header_read_timeout(IDLE_LIMIT.min(app.config.timeout))
        .max_buf_size(BUFFER_BYTES);
    let mut stop = pin!(stop);
    loop {
        let stream = tokio::select! {
            biased;
            () = &mut stop => break,
            stream = accept(&listener, &registry, max_connections) => stream,
        };
        tune(&stream, app.config.timeout);
        let registration = registry.register();
        let socket = WatchedSocket { stream, connection: registration.0.clone() };
        let (routes, connection) = (routes.clone(), registration.0.clone());
        let service = service_fn(move |request| respond(routes.clone(), connection.clone(), request));
        let serving = open.watch(http.serve_connection(TokioIo::new(socket), service));
        tokio::spawn(async move {
            // In this order, so that a client that is evicted is first told why.
            tokio::select! {
                biased;
                _ = serving => {}
                _ = registration.0.evicted() => {}
            }
        });
    }
    drop(listener);
    log::info!("shutting down");
    let mut closed = pin!(open.shutdown());
    if timeout(GRACE, &mut closed).await.is_err() {
        app.shutting_down.send_replace(true);
        // A client that does not read is left.
        let _ = timeout(GRACE, closed).await;
    }
    Ok(())
}

fn connection_limit() -> usize {
    // The usual soft limit, of a few hundred, is within reach of idle connections.
    let files = shohin_platform::raise_file_limit().unwrap_or_else(|error| {
        log::warn!("cannot raise the limit on open files: {error}");
        usize::MAX
    });
    (files - RESERVED_FILES.min(files / 2)).min(MAX_CONNECTIONS)
}

/// The next connection. With `most` open, the idlest is closed first; if none is idle, new ones wait.
async fn accept(listener: &TcpListener, registry: &Registry, most: usize) -> TcpStream {
    loop {
        if registry.connections() < most {
            match listener.accept().await {
                Ok((stream, _)) => return stream,
                Err(error) => log::warn!("cannot accept a connection: {error}"),
            }
        }
        if registry.evict_idlest() {
            tokio::task::yield_now().await;
        } else {
            sleep(FULL_PAUSE).await;
        }
    }
}

/// Errors get the shape of their route's API here, wherever they arose.
async fn respond(
    routes: Router,
    connection: Arc<Connection>,
    mut request: Request<Incoming>,
) -> Result<Response, Infallible> {
    let dialect = api::Dialect::of(request.uri().path());
    request.extensions_mut().insert(connection.clone());
    let response = tokio::select! {
        biased;
        reason = connection.evicted() => reason.into_response(),
        response = TowerToHyperService::new(routes).call(request) => response?,
    };
    Ok(error::reword(response, dialect))
}

/// Sets the socket's options. That fails only on a socket that has closed already.
fn tune(socket: &TcpStream, stall_limit: Duration) {
    // Without this a token can wait for the one before it to be acknowledged.
    let _ = socket.set_nodelay(true);
    let _ = shohin_platform::limit_stalls(socket, stall_limit);
}
