//! A stream: a queue, and a thread that runs it in order.

use std::any::Any;
use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use super::graphs::{Capture, Recording};
use super::memory::os_error;
use crate::backend::handles::Handles;
use crate::backend::monitor::Monitor;
use crate::backend::{Opaque, RawStream};
use crate::lock;
use crate::{Error, Result};

/// Process-wide, because a link over the application's transport belongs to no backend.
static STREAMS: Mutex<Handles<Arc<Worker>>> = Mutex::new(Handles::new());

pub(super) type Job = Box<dyn FnOnce() -> Result<()> + Send>;

/// Makes a job each time it is queued, which for a graph's step is at each launch.
pub(super) type Step = Box<dyn Fn() -> Job + Send + Sync>;

#[derive(Default)]
struct Queue {
    jobs: VecDeque<Job>,
    submitted: u64,
    /// The capture that it was last in, and its branch there.
    capture: Option<(Arc<Capture>, usize)>,
    closed: bool,
}

impl Queue {
    fn branch(&self) -> Option<&(Arc<Capture>, usize)> {
        self.capture.as_ref().filter(|(capture, _)| capture.is_open())
    }

    fn push(&mut self, job: Job) {
        self.jobs.push_back(job);
        self.submitted += 1;
    }
}

#[derive(Default)]
struct Progress {
    completed: u64,
    /// The first job that failed. As on a GPU, every later point of the stream reports it.
    failure: Option<(u64, Error)>,
}

#[derive(Default)]
pub(super) struct Worker {
    queue: Monitor<Queue>,
    progress: Monitor<Progress>,
}

/// The point in a stream after its first `jobs` jobs.
#[derive(Clone)]
pub(super) struct Mark {
    worker: Arc<Worker>,
    jobs: u64,
}

impl Mark {
    pub fn reached(&self, timeout: Duration) -> Result<bool> {
        let is_past = |progress: &Progress| progress.completed >= self.jobs;
        let progress = self.worker.progress.wait_for(timeout, is_past);
        match &progress.failure {
            _ if !is_past(&progress) => Ok(false),
            Some((job, error)) if *job <= self.jobs => Err(error.clone()),
            _ => Ok(true),
        }
    }
}

pub(super) fn run_caught(job: Job) -> Result<()> {
    catch_unwind(AssertUnwindSafe(job)).unwrap_or_else(|payload| Err(panicked(payload)))
}

fn panicked(payload: Box<dyn Any + Send>) -> Error {
    let text = payload.downcast_ref::<String>().map(String::as_str);
    let text = text.or(payload.downcast_ref::<&str>().copied());
    Error::Driver {
        call: "a host kernel",
        code: -1,
        message: format!("it panicked: {}", text.unwrap_or("no message")),
    }
}

fn not_capturing() -> Error {
    Error::Capture("the stream is not capturing".into())
}

impl Worker {
    pub fn start() -> Result<RawStream> {
        let worker = Arc::new(Self::default());
        let for_thread = Arc::clone(&worker);
        std::thread::Builder::new()
            .name("ebbtide-stream".into())
            .spawn(move || for_thread.run())
            .map_err(|error| os_error("pthread_create", error))?;
        Ok(RawStream(lock(&STREAMS).insert(worker)))
    }

    /// The thread ends once it has run what is queued.
    pub fn stop(stream: RawStream) {
        let worker = lock(&STREAMS).remove(stream.0);
        if let Some(worker) = worker {
            drop(worker.queue.update(|queue| {
                queue.closed = true;
                queue.capture.take()
            }));
        }
    }

    pub fn of(stream: RawStream) -> Result<Arc<Self>> {
        let worker = lock(&STREAMS).get(stream.0).cloned();
        worker.ok_or_else(|| Error::InvalidArgument(format!("no host stream {}", stream.0)))
    }

    fn next_job(&self) -> Option<Job> {
        let mut queue = self.queue.wait(|q| q.closed || !q.jobs.is_empty());
        queue.jobs.pop_front()
    }

    fn run(&self) {
        // Jobs after a failure still run, so that peers and other streams are not left waiting.
        while let Some(job) = self.next_job() {
            let outcome = run_caught(job);
            self.progress.update(|progress| {
                progress.completed += 1;
                if let Err(error) = outcome {
                    progress.failure.get_or_insert((progress.completed, error));
                }
            });
        }
    }

    /// Queues the step, or records it if the stream is capturing.
    pub fn submit(&self, step: Step) {
        self.queue.update(|queue| match queue.branch() {
            Some((capture, branch)) => {
                _ = capture.change(|recording| recording.steps.push(*branch, step))
            }
            None => queue.push(step()),
        });
    }

    pub fn submit_fn(&self, work: impl Fn() + Clone + Send + Sync + 'static) {
        self.submit(Box::new(move || {
            let work = work.clone();
            Box::new(move || {
                work();
                Ok(())
            })
        }));
    }

    fn outside_capture<R>(&self, what: &str, then: impl FnOnce(&mut Queue) -> R) -> Result<R> {
        let mut queue = self.queue.lock();
        match queue.branch() {
            Some(_) => Err(Error::Capture(format!("{what} cannot be captured"))),
            None => Ok(then(&mut queue)),
        }
    }

    /// Queues a job that a graph could not repeat.
    pub fn submit_once(&self, what: &str, job: Job) -> Result<()> {
        self.outside_capture(what, |queue| queue.push(job))?;
        self.queue.notify();
        Ok(())
    }

    pub fn mark(self: Arc<Self>) -> Result<Mark> {
        let jobs = self.outside_capture("an event", |queue| queue.submitted)?;
        Ok(Mark { worker: self, jobs })
    }

    pub fn begin_capture(&self) -> Result<()> {
        self.outside_capture("another capture", |queue| queue.capture = Some((Capture::open(), 0)))
    }

    /// The capture that it is in, and its branch there.
    pub fn capture(&self) -> Option<(Arc<Capture>, usize)> {
        self.queue.lock().branch().cloned()
    }

    /// Waits for a point of a capture, which it joins if it is in none.
    pub fn wait_in(&self, capture: &Arc<Capture>, point: usize) -> Result<()> {
        let mut queue = self.queue.lock();
        let branch = match queue.branch() {
            Some((own, branch)) if Arc::ptr_eq(own, capture) => *branch,
            Some(_) => return Err(Error::Capture("the event belongs to another capture".into())),
            None => capture.change(|recording| recording.steps.fork())?,
        };
        queue.capture = Some((capture.clone(), branch));
        capture.change(|recording| recording.steps.wait(branch, point))
    }

    pub fn tie_to_capture(&self, token: Opaque) -> Result<()> {
        self.capture().ok_or_else(not_capturing)?.0.change(|recording| recording.tokens.push(token))
    }

    pub fn end_capture(&self) -> Result<Recording> {
        self.capture().filter(|&(_, branch)| branch == 0).ok_or_else(not_capturing)?.0.close()
    }
}
