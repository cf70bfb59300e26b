//! Rank 0's loop: batches the admitted requests into steps, oldest first.

use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::Duration;

use anyhow::Result;
use candle_core::Tensor;
use tokio::sync::{mpsc, oneshot};

use crate::Args;
use crate::budget::Claim;
use crate::memory::RankReport;
use crate::sampler::Sampler;
use crate::worker::{Piece, Worker};

/// While idle, an empty step this often keeps the ranks inside their deadline, and finds a dead one.
const HEARTBEAT: Duration = Duration::from_millis(200);

pub enum Command {
    Complete(Box<Job>),
    Report(oneshot::Sender<Vec<RankReport>>),
    Stop,
}

pub struct Job {
    pub id: u64,
    /// The prompt, and then what has been generated.
    pub tokens: Vec<u32>,
    /// The length at which to stop.
    pub capacity: usize,
    /// `None` takes the likeliest token.
    pub sampler: Option<Sampler>,
    pub end_tokens: Vec<u32>,
    pub return_logits: bool,
    /// Closed when the client has gone.
    pub output: mpsc::UnboundedSender<Result<Token>>,
    pub _claim: Claim,
}

pub struct Token {
    pub id: u32,
    pub logits: Option<Vec<f32>>,
    pub finish_reason: Option<&'static str>,
}

pub struct Scheduler {
    commands: Receiver<Command>,
    /// Each job, with how many of its tokens are in the cache.
    jobs: Vec<(Box<Job>, usize)>,
    /// Sequences whose caches the next step frees, before it makes any new one.
    ended: Vec<u64>,
    max_batch: usize,
    step_tokens: usize,
}

impl Scheduler {
    pub fn new(args: &Args) -> (Self, Sender<Command>) {
        let (sender, commands) = channel();
        let scheduler = Self {
            commands,
            jobs: Vec::new(),
            ended: Vec::new(),
            max_batch: args.max_batch.get(),
            step_tokens: args.step_tokens.get(),
        };
        (scheduler, sender)
    }

    /// Runs until told to stop, or until a rank fails.
    pub fn run(&mut self, worker: &mut Worker) -> Result<()> {
        loop {
            let idle = self.jobs.is_empty() && self.ended.is_empty();
            let first = idle.then(|| self.commands.recv_timeout(HEARTBEAT).ok()).flatten();
            let mut askers = Vec::new();
            for command in first.into_iter().chain(self.commands.try_iter()) {
                match command {
                    Command::Complete(job) => self.jobs.push((job, 0)),
                    Command::Report(asker) => askers.push(asker),
                    Command::Stop => return Ok(()),
                }
            }
            let abandoned = self.jobs.extract_if(.., |(job, _)| job.output.is_closed());
            self.ended.extend(abandoned.map(|(job, _)| job.id));

            let pieces = self.plan();
            if let Some(logits) = worker.step(&std::mem::take(&mut self.ended), &pieces)? {
                self.deliver(&logits)?;
            }
            for asker in askers {
                let _ = asker.send(worker.report()?);
            }
        }
    }

    /// A piece for each of the first jobs, while the step has room.
    fn plan(&mut self) -> Vec<Piece> {
        let mut room = self.step_tokens;
        let take = |(job, cached): &mut (Box<Job>, usize)| {
            let tokens: Vec<u32> = job.tokens[*cached..].iter().copied().take(room).collect();
            let past = std::mem::replace(cached, *cached + tokens.len());
            room -= tokens.len();
            (!tokens.is_empty()).then_some(Piece {
                sequence: job.id,
                capacity: job.capacity,
                past,
                tokens,
            })
        };
        self.jobs.iter_mut().take(self.max_batch).map_while(take).collect()
    }

    /// Row `i` of `logits` belongs to job `i`.
    fn deliver(&mut self, logits: &Tensor) -> Result<()> {
        let likeliest = logits.argmax(1)?.to_vec1::<u32>()?;
        // From the back, so that removing a job leaves the earlier rows in place.
        for (row, likeliest) in likeliest.into_iter().enumerate().rev() {
            let (job, cached) = &mut self.jobs[row];
            if *cached < job.tokens.len() {
                continue;
            }
            let wanted = job.sampler.is_some() || job.return_logits;
            // A view would bring the whole batch to the host.
            let read = || logits.get(row)?.force_contiguous()?.to_vec1();
            let values = if wanted { read()? } else { Vec::new() };
            let drawn = job.sampler.as_mut().map_or(Ok(likeliest), |sampler| sampler.draw(&values));
            let token = drawn.map(|id| {
                job.tokens.push(id);
                let finish_reason = if job.end_tokens.contains(&id) {
                    Some("stop")
                } else {
                    (job.tokens.len() == job.capacity).then_some("length")
                };
                Token { id, logits: job.return_logits.then_some(values), finish_reason }
            });
            let output = job.output.clone();
            if !token.as_ref().is_ok_and(|token| token.finish_reason.is_none()) {
                // The claim goes back before the client hears, so that its next request fits.
                self.ended.push(self.jobs.remove(row).0.id);
            }
            let _ = output.send(token);
        }
        Ok(())
    }
}
