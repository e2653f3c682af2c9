//! A hub on loopback, which can be told to misbehave.

use std::collections::BTreeMap;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread;

use serde_json::json;
use sha1::Sha1;
use sha2::{Digest, Sha256};

#[derive(Clone, Debug)]
pub struct Request {
    pub method: String,
    pub path: String,
    pub headers: BTreeMap<String, String>,
}

impl Request {
    pub fn is_download_of(&self, name: &str) -> bool {
        self.method == "GET" && self.path.ends_with(name)
    }
}

pub struct Reply {
    pub status: u16,
    pub headers: BTreeMap<&'static str, String>,
    pub body: Vec<u8>,
}

impl Reply {
    pub fn new(status: u16, body: &[u8]) -> Self {
        let headers = [("content-length", body.len().to_string())].into();
        Self { status, headers, body: body.to_vec() }
    }

    pub fn with(mut self, name: &'static str, value: impl ToString) -> Self {
        self.headers.insert(name, value.to_string());
        self
    }
}

type Fault = Box<dyn FnMut(&Request, Reply) -> Reply + Send>;

pub struct State {
    /// The only branch, as it is spelled in a URL.
    pub branch: String,
    pub commit: String,
    pub files: BTreeMap<String, Vec<u8>>,
    pub requests: Vec<Request>,
    /// Gets the right reply, and gives the one to send.
    fault: Fault,
}

pub struct MockHub {
    pub url: String,
    state: Arc<Mutex<State>>,
}

impl MockHub {
    pub fn start(files: BTreeMap<String, Vec<u8>>) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let (commit, fault) = ("1".repeat(40), Box::new(|_: &_, reply| reply));
        let state = Arc::new(Mutex::new(State {
            branch: "main".to_owned(),
            commit,
            files,
            requests: Vec::new(),
            fault,
        }));
        let shared = state.clone();
        // A client that hangs up early is no failure of the mock's.
        thread::spawn(move || listener.incoming().for_each(|it| drop(serve(it.unwrap(), &shared))));
        Self { url, state }
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    pub fn misbehave(&self, fault: impl FnMut(&Request, Reply) -> Reply + Send + 'static) {
        self.state().fault = Box::new(fault);
    }

    pub fn behave(&self) {
        self.misbehave(|_, reply| reply);
    }
}

fn serve(mut stream: TcpStream, state: &Mutex<State>) -> io::Result<()> {
    let mut first = [0];
    if stream.peek(&mut first).is_ok() && first == [5] {
        accept_socks(&mut stream)?;
    }
    let mut lines = BufReader::new(&stream).lines().map_while(Result::ok);
    let line = lines.next().unwrap_or_default();
    let [method, path, ..] = line.split(' ').collect::<Vec<_>>()[..] else { return Ok(()) };
    let header =
        |line: String| line.split_once(": ").map(|(key, it)| (key.to_lowercase(), it.into()));
    let request = Request {
        method: method.into(),
        path: path.into(),
        headers: lines.map_while(header).collect(),
    };

    let mut state = state.lock().unwrap();
    let reply = state.reply(&request);
    let Reply { status, headers, body } = (state.fault)(&request, reply);
    state.requests.push(request);
    write!(stream, "HTTP/1.1 {status} X\r\nconnection: close\r\n")?;
    headers.iter().try_for_each(|(name, value)| write!(stream, "{name}: {value}\r\n"))?;
    stream.write_all(b"\r\n")?;
    stream.write_all(if method == "HEAD" { &[] } else { &body })
}

/// Plays a SOCKS 5 proxy that is asked for an IPv4 address, and then the server behind it.
fn accept_socks(stream: &mut TcpStream) -> io::Result<()> {
    let mut greeting = [0; 2];
    stream.read_exact(&mut greeting)?;
    stream.read_exact(&mut vec![0; greeting[1].into()])?;
    stream.write_all(&[5, 0])?;
    stream.read_exact(&mut [0; 10])?;
    stream.write_all(&[5, 0, 0, 1, 0, 0, 0, 0, 0, 0])
}

impl State {
    fn reply(&self, request: &Request) -> Reply {
        let missing = |code| Reply::new(404, b"").with("x-error-code", code);
        if let Some((_, revision)) = request.path.split_once("/revision/") {
            let siblings =
                Vec::from_iter(self.files.keys().map(|name| json!({ "rfilename": name })));
            let listing = json!({ "sha": self.commit, "siblings": siblings }).to_string();
            let is_known = [&*self.branch, &self.commit].contains(&revision);
            return if is_known {
                Reply::new(200, listing.as_bytes())
            } else {
                missing("RevisionNotFound")
            };
        }
        let place = request.path.split_once("/resolve/").and_then(|it| it.1.split_once('/'));
        let Some((_, name)) = place.filter(|it| [&*self.branch, &self.commit].contains(&it.0))
        else {
            return missing("RevisionNotFound");
        };
        let Some(bytes) = self.files.get(name) else {
            return missing("EntryNotFound").with("x-repo-commit", &self.commit);
        };
        let etag = match name.ends_with(".safetensors") {
            true => format!("\"{:x}\"", Sha256::digest(bytes)),
            false => format!(
                "\"{:x}\"",
                Sha1::digest([format!("blob {}\0", bytes.len()).as_bytes(), bytes].concat())
            ),
        };
        let reply = match request
            .headers
            .get("range")
            .and_then(|it| it["bytes=".len()..].split_once('-'))
        {
            Some((first, last)) => {
                let (first, last) =
                    (first.parse().unwrap(), last.parse().unwrap_or(bytes.len() - 1));
                Reply::new(206, &bytes[first..=last])
                    .with("content-range", format!("bytes {first}-{last}/{}", bytes.len()))
            }
            None => Reply::new(200, bytes),
        };
        reply.with("etag", etag).with("x-repo-commit", &self.commit)
    }
}
