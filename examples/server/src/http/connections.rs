//! Accepts connections and closes idle ones, which `axum::serve` would keep for ever.

use std::pin::pin;
use std::time::Duration;

use axum::Router;
use axum::serve::Listener;
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::server::graceful::GracefulShutdown;
use hyper_util::service::TowerToHyperService;
use tokio::net::TcpListener;
use tokio_io_timeout::TimeoutWriter;

/// How long clients get to read their last answers.
const LINGER: Duration = Duration::from_secs(2);

pub async fn serve(
    mut listener: TcpListener,
    routes: Router,
    idle_timeout: Duration,
    stop: impl Future<Output = ()>,
) {
    let mut http = http1::Builder::new();
    // This also runs between one request and the next.
    http.timer(TokioTimer::new()).header_read_timeout(idle_timeout);
    let (connections, mut stop) = (GracefulShutdown::new(), pin!(stop));
    loop {
        let (socket, _) = tokio::select! {
            // axum's version waits and tries again when descriptors run out.
            accepted = Listener::accept(&mut listener) => accepted,
            () = &mut stop => break,
        };
        // Tokens are small writes, which Nagle's algorithm would hold back.
        let _ = socket.set_nodelay(true);
        // For a client that stops reading.
        let mut socket = TimeoutWriter::new(socket);
        socket.set_timeout(Some(idle_timeout));
        let service = TowerToHyperService::new(routes.clone());
        let connection = http.serve_connection(TokioIo::new(Box::pin(socket)), service);
        tokio::spawn(connections.watch(connection));
    }
    drop(listener);
    let _ = tokio::time::timeout(LINGER, connections.shutdown()).await;
}
