//! One stream, from its request's headers to its end.

use std::task::{Poll, Waker};

use weir::embedded::{
    Header, Headers, HeldLease, HttpAction, HttpAnswer, HttpRequest, StreamEnd, Task, TaskOutput,
    Weir,
};

use crate::config::FilterConfig;
use crate::envoy::{self, Stream};
use crate::metadata;
use crate::reply::Reply;
use crate::wake::Resume;

pub struct Filter<'config> {
    config: &'config FilterConfig,
    state: State,
}

enum State {
    New,
    /// The waker goes first when they are dropped.
    Waiting(Resume, Task),
    Forwarded {
        for_client: Headers,
        lease: Option<HeldLease>,
    },
    Over,
}

/// What Envoy is to be told, once the filter is no longer borrowed.
pub enum Step {
    Forward,
    Wait,
    Reply(Reply),
}

impl<'config> Filter<'config> {
    pub fn new(config: &'config FilterConfig) -> Self {
        Self {
            config,
            state: State::New,
        }
    }

    /// For the request's headers, and for each wake-up after them.
    pub fn advance(&mut self, stream: &mut Stream) -> Step {
        let (mut task, mut resume) = match std::mem::replace(&mut self.state, State::Over) {
            State::New => (self.ask(stream), None),
            State::Waiting(resume, task) => (task, Some(resume)),
            decided => {
                self.state = decided;
                return Step::Wait;
            }
        };
        // Most decisions never wait, and so are first tried with no way to be woken.
        let mut waker = resume.as_ref().map_or(Waker::noop().clone(), Resume::waker);
        loop {
            match (task.poll(&waker), resume.take()) {
                (Poll::Ready(TaskOutput::Answer(answer, lease)), _) => {
                    return self.apply(stream, answer, lease);
                }
                (Poll::Ready(TaskOutput::AskAgain), kept) => {
                    (task, resume) = (self.ask(stream), kept)
                }
                (Poll::Pending, None) => waker = resume.insert(Resume::new(stream)).waker(),
                (Poll::Pending, Some(resume)) => {
                    self.state = State::Waiting(resume, task);
                    return Step::Wait;
                }
            }
        }
    }

    fn ask(&self, stream: &Stream) -> Task {
        let (config, route_id) = (self.config, stream.route_id());
        let route = route_id.config();
        if route.is_none() && !route_id.is_null() {
            return Weir::refuse("a route's config for this filter names another module");
        }
        let routes = || route.as_deref().into_iter().chain([&config.route]);
        let context = routes().flat_map(|route| &route.context);
        let mut request = HttpRequest {
            peer: stream.client_address(),
            headers: stream.request_headers(),
            context: context
                .map(|(name, value)| (name.as_bytes(), value.as_bytes()))
                .collect(),
            cost: routes().find_map(|route| route.cost),
            is_in_module: true,
            ..HttpRequest::default()
        };
        let names = [
            Some(":method"),
            Some(":authority"),
            Some(":path"),
            config.account_header.as_deref(),
            config.plan_header.as_deref(),
        ];
        [
            request.method,
            request.host,
            request.path,
            request.account,
            request.plan,
        ] = names.map(|name| {
            name.and_then(|name| request.header(name.as_bytes()))
                .unwrap_or_default()
        });

        #[cfg(feature = "test-panics")]
        match request.header(b"x-weir-panic") {
            Some(b"in a task") => weir::embedded::spawn_thread("test", || panic!("asked for")),
            Some(_) => panic!("asked for"),
            None => {}
        }
        let weir = config
            .weir
            .as_ref()
            .expect("Envoy serves nothing while it validates");
        weir.decide(&request)
    }

    fn apply(&mut self, stream: &mut Stream, answer: HttpAnswer, lease: Option<HeldLease>) -> Step {
        if let Some(fields) = &answer.metadata {
            metadata::write(stream, metadata::NAMESPACE, fields);
        }
        let (set, remove) = match answer.action {
            HttpAction::Forward { set, remove } => (set, remove),
            HttpAction::Refuse(refusal) => {
                return Step::Reply(Reply::new(stream, refusal, answer.headers));
            }
        };
        for name in &remove {
            stream.set_header(envoy::Headers::Request, name, None);
        }
        set_headers(stream, envoy::Headers::Request, &set);
        let for_client = answer.headers;
        self.state = State::Forwarded { for_client, lease };
        Step::Forward
    }

    pub fn add_response_headers(&mut self, mut stream: Stream) {
        if let State::Forwarded { for_client, .. } = &self.state {
            set_headers(&mut stream, envoy::Headers::Response, for_client);
        }
    }

    pub fn end(&mut self, stream: &Stream) {
        if let State::Forwarded {
            lease: Some(lease), ..
        } = &mut self.state
        {
            lease.end = StreamEnd {
                cost: true_cost(self.config, stream),
                status: stream.response_status(),
            };
        }
        self.state = State::Over;
    }
}

fn set_headers(stream: &mut Stream, map: envoy::Headers, headers: &Headers) {
    for Header { name, value } in headers {
        stream.set_header(map, name.as_bytes(), Some(value));
    }
}

/// The latest word stands: a filter's, or a trailer's, or a header's.
fn true_cost(config: &FilterConfig, stream: &Stream) -> Option<u64> {
    let from_metadata = config
        .settle_metadata
        .as_ref()
        .and_then(|at| stream.metadata_number(&at.namespace, &at.key));
    let from = |map| StreamEnd::read_number(stream.header(map, config.settle_header.as_ref()?)?);
    from_metadata
        .and_then(StreamEnd::whole_number)
        .or_else(|| from(envoy::Headers::ResponseTrailers))
        .or_else(|| from(envoy::Headers::Response))
}
