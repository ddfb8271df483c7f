//! The agent's HTTP server. It only reads, it shows stacks and locations only for the token, and its connections are
//! bounded in number and time.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, anyhow};
use bytes::Bytes;
use http_body_util::Full;
use hyper::header::{ALLOW, AUTHORIZATION, CONTENT_TYPE, HeaderValue, WWW_AUTHENTICATE};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Method, Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use tokio::net::TcpListener;
use tokio::sync::{Semaphore, mpsc, oneshot};

use super::token::Token;
use crate::output::metrics::Locations;

const MAX_CONNECTIONS: usize = 64;
const LONGEST_CONNECTION: Duration = Duration::from_secs(20);
const TEXT: &str = "text/plain; charset=utf-8";
const ROUTES: [(&str, Route, &str); 3] = [
    ("/metrics", Route::Metrics(Locations::Shown), "text/plain; version=0.0.4; charset=utf-8"),
    ("/healthz", Route::Health, TEXT),
    ("/debug/pprof/heap", Route::Heap, "application/octet-stream"),
];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Route {
    Metrics(Locations),
    Health,
    Heap,
}

/// An error is the reason why the agent is not well.
pub type Answer = Result<Vec<u8>, String>;
pub type Question = (Route, oneshot::Sender<Answer>);

/// The status of a request that is not passed on, and the reason.
type Refusal = (StatusCode, String);

/// Decides who may ask what.
struct Guard {
    token: Token,
    /// It goes by the listening address, since a proxy or a sidecar makes any peer look local.
    is_on_loopback: bool,
}

impl Guard {
    fn new(token: Token, address: SocketAddr) -> Self {
        Self { token, is_on_loopback: address.ip().to_canonical().is_loopback() }
    }

    /// Gives what to ask the agent, and the answer's content type.
    fn admit<B>(&self, request: &Request<B>) -> Result<(Route, &'static str), Refusal> {
        let found = ROUTES.iter().find(|(path, ..)| *path == request.uri().path());
        let unauthorized = |problem: &str| {
            let remedy = "Send `Authorization: Bearer TOKEN`, with the contents of agent-token in the agent's \
                --record-dir, or of its --token-file.";
            Err((StatusCode::UNAUTHORIZED, format!("{problem} {remedy}")))
        };
        let has_token =
            request.headers().get(AUTHORIZATION).map(|header| self.token.is_in(header.as_bytes()));
        match (found, has_token) {
            (Some((_, Route::Health, _)), _) | (_, Some(true)) => {}
            // A scraper with a stale token must fail, or it would lose the locations unnoticed.
            (_, Some(false)) => return unauthorized("The token is wrong."),
            (Some((_, Route::Heap, _)), None) => return unauthorized("Stacks need the token."),
            (_, None) if !self.is_on_loopback => {
                return unauthorized("Off loopback, all but /healthz needs the token.");
            }
            (_, None) => {}
        }
        match found {
            None => Err((
                StatusCode::NOT_FOUND,
                format!("The routes are {}.", ROUTES.map(|row| row.0).join(", ")),
            )),
            Some(_) if ![Method::GET, Method::HEAD].contains(request.method()) => {
                Err((StatusCode::METHOD_NOT_ALLOWED, "The routes are read-only.".into()))
            }
            Some((_, Route::Metrics(_), sort)) if has_token.is_none() => {
                Ok((Route::Metrics(Locations::Withheld), sort))
            }
            Some((_, route, sort)) => Ok((*route, sort)),
        }
    }
}

/// Serves until the runtime ends. It also gives the address, whose port the kernel may have chosen.
pub async fn start(address: SocketAddr, token: Token) -> Result<(SocketAddr, mpsc::Receiver<Question>)> {
    let listener = TcpListener::bind(address).await.map_err(|error| {
        anyhow!(
            "cannot listen on {address}: {}; give another address with --listen",
            crate::os_reason(&error)
        )
    })?;
    let (address, (sender, questions)) = (listener.local_addr()?, mpsc::channel(MAX_CONNECTIONS));
    let guard = Arc::new(Guard::new(token, address));
    tokio::spawn(async move {
        let room = Arc::new(Semaphore::new(MAX_CONNECTIONS));
        while let Ok(permit) = Arc::clone(&room).acquire_owned().await {
            let Ok((stream, _)) = listener.accept().await else {
                tokio::time::sleep(Duration::from_millis(100)).await;
                continue;
            };
            let (sender, guard) = (sender.clone(), Arc::clone(&guard));
            let service = service_fn(move |request| respond(guard.admit(&request), sender.clone()));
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
    admitted: Result<(Route, &'static str), Refusal>,
    questions: mpsc::Sender<Question>,
) -> Result<Response<Full<Bytes>>, Infallible> {
    let (status, sort, body) = match admitted {
        Err((status, reason)) => (status, TEXT, format!("{reason}\n").into()),
        Ok((route, sort)) => {
            let (sender, answer) = oneshot::channel();
            let _ = questions.send((route, sender)).await;
            match answer.await.unwrap_or_else(|_| Err("The agent is stopping.".into())) {
                Ok(body) => (StatusCode::OK, sort, body),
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
    if status == StatusCode::UNAUTHORIZED {
        response
            .headers_mut()
            .insert(WWW_AUTHENTICATE, HeaderValue::from_static(r#"Bearer realm="leakbpf""#));
    }
    Ok(response)
}

#[cfg(test)]
mod tests {
    use super::*;

    const RIGHT: Option<&str> = Some("Bearer secret");
    const SHOWN: Result<Route, u16> = Ok(Route::Metrics(Locations::Shown));

    /// What becomes of a request for the metrics, the stacks, the health, and a path that is no route.
    fn outcomes(address: &str, header: Option<&str>) -> [Result<Route, u16>; 4] {
        let guard = Guard::new(Token::parse(b"secret").unwrap(), address.parse().unwrap());
        ["/metrics", "/debug/pprof/heap?seconds=1", "/healthz", "/other"].map(|path| {
            let request =
                header.iter().fold(Request::get(path), |to, value| to.header(AUTHORIZATION, *value));
            let outcome = guard.admit(&request.body(()).unwrap());
            outcome.map(|(route, _)| route).map_err(|(status, _)| status.as_u16())
        })
    }

    #[test]
    fn on_loopback_only_stacks_and_locations_need_the_token() {
        for address in ["127.0.0.1:1", "127.0.0.2:1", "[::1]:1", "[::ffff:127.0.0.1]:1"] {
            let withheld = Ok(Route::Metrics(Locations::Withheld));
            assert_eq!(outcomes(address, None), [withheld, Err(401), Ok(Route::Health), Err(404)]);
            assert_eq!(outcomes(address, RIGHT), [SHOWN, Ok(Route::Heap), Ok(Route::Health), Err(404)]);
        }
    }

    #[test]
    fn off_loopback_all_but_the_health_needs_the_token() {
        for address in ["0.0.0.0:1", "[::]:1", "192.0.2.1:1"] {
            assert_eq!(outcomes(address, None), [Err(401), Err(401), Ok(Route::Health), Err(401)]);
            assert_eq!(outcomes(address, RIGHT), [SHOWN, Ok(Route::Heap), Ok(Route::Health), Err(404)]);
        }
    }

    #[test]
    fn a_wrong_token_is_refused_on_loopback_too() {
        let refused = [Err(401), Err(401), Ok(Route::Health), Err(401)];
        assert_eq!(outcomes("127.0.0.1:1", Some("Bearer stale")), refused);
    }
}
