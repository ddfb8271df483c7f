//! The agent's HTTP server. It only reads, and its connections are bounded in number and time.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, anyhow};
use bytes::Bytes;
use http_body_util::Full;
use hyper::header::{ALLOW, CONTENT_TYPE, HeaderValue};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Method, Response, StatusCode};
use hyper_util::rt::TokioIo;
use tokio::net::TcpListener;
use tokio::sync::{Semaphore, mpsc, oneshot};

const MAX_CONNECTIONS: usize = 64;
const LONGEST_CONNECTION: Duration = Duration::from_secs(20);
const TEXT: &str = "text/plain; charset=utf-8";
const ROUTES: [(&str, Route, &str); 3] = [
    ("/metrics", Route::Metrics, "text/plain; version=0.0.4; charset=utf-8"),
    ("/healthz", Route::Health, TEXT),
    ("/debug/pprof/heap", Route::Heap, "application/octet-stream"),
];

#[derive(Clone, Copy)]
pub enum Route {
    Metrics,
    Health,
    Heap,
}

/// An error is the reason why the agent is not well.
pub type Answer = Result<Vec<u8>, String>;
pub type Question = (Route, oneshot::Sender<Answer>);

/// Serves until the runtime ends. It also gives the address, whose port the kernel may have chosen.
pub async fn start(address: SocketAddr) -> Result<(SocketAddr, mpsc::Receiver<Question>)> {
    let listener = TcpListener::bind(address).await.map_err(|error| {
        anyhow!(
            "cannot listen on {address}: {}; give another address with --listen",
            crate::os_reason(&error)
        )
    })?;
    let (address, (sender, questions)) = (listener.local_addr()?, mpsc::channel(MAX_CONNECTIONS));
    tokio::spawn(async move {
        let room = Arc::new(Semaphore::new(MAX_CONNECTIONS));
        while let Ok(permit) = Arc::clone(&room).acquire_owned().await {
            let Ok((stream, _)) = listener.accept().await else {
                tokio::time::sleep(Duration::from_millis(100)).await;
                continue;
            };
            let sender = sender.clone();
            let service = service_fn(move |request| {
                respond(request.method().clone(), request.uri().path().to_owned(), sender.clone())
            });
            let connection = http1::Builder::new()
                .keep_alive(false)
                .max_buf_size(16 << 10)
                .serve_connection(TokioIo::new(stream), service);
            tokio::spawn(async move {
                let _ = tokio::time::timeout(LONGEST_CONNECTION, connection).await;
                drop(permit);
            });
        }
    });
    Ok((address, questions))
}

async fn respond(
    method: Method,
    path: String,
    questions: mpsc::Sender<Question>,
) -> Result<Response<Full<Bytes>>, Infallible> {
    let (status, sort, body) = match ROUTES.iter().find(|(known, ..)| *known == path) {
        None => (
            StatusCode::NOT_FOUND,
            TEXT,
            format!("The routes are {}.\n", ROUTES.map(|row| row.0).join(", ")).into(),
        ),
        Some(_) if method != Method::GET && method != Method::HEAD => {
            (StatusCode::METHOD_NOT_ALLOWED, TEXT, "The routes are read-only.\n".into())
        }
        Some((_, route, sort)) => {
            let (sender, answer) = oneshot::channel();
            let _ = questions.send((*route, sender)).await;
            match answer.await.unwrap_or_else(|_| Err("The agent is stopping.".into())) {
                Ok(body) => (StatusCode::OK, *sort, body),
                Err(problem) => (StatusCode::SERVICE_UNAVAILABLE, TEXT, format!("{problem}\n").into()),
            }
        }
    };
    let mut response = Response::new(Full::from(body));
    *response.status_mut() = status;
    response.headers_mut().extend(
        [(CONTENT_TYPE, sort), (ALLOW, "GET, HEAD")]
            .map(|(name, value)| (name, HeaderValue::from_static(value))),
    );
    Ok(response)
}
