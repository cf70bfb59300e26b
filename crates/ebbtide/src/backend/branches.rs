//! A capture's work on several streams, as the backends that have no driver record it.

/// One step of a branch. Points are numbered in the order of their records.
#[derive(Clone)]
pub(super) enum Node<T> {
    Work(T),
    Record(usize),
    Wait(usize),
}

/// The first branch is the stream that began the capture.
pub(super) struct Branches<T> {
    /// Each with its branch, in the order of the calls, which is one order that they may run in.
    pub nodes: Vec<(usize, Node<T>)>,
    /// For each branch, how much work of each it follows.
    follows: Vec<Vec<usize>>,
    /// The same for each point.
    points: Vec<Vec<usize>>,
}

impl<T> Default for Branches<T> {
    fn default() -> Self {
        Self { nodes: Vec::new(), follows: vec![vec![0]], points: Vec::new() }
    }
}

impl<T> Branches<T> {
    pub fn count(&self) -> usize {
        self.follows.len()
    }

    pub fn fork(&mut self) -> usize {
        let branches = self.count() + 1;
        self.follows.push(Vec::new());
        self.follows.iter_mut().for_each(|follows| follows.resize(branches, 0));
        branches - 1
    }

    pub fn push(&mut self, branch: usize, work: T) {
        self.follows[branch][branch] += 1;
        self.nodes.push((branch, Node::Work(work)));
    }

    pub fn record(&mut self, branch: usize) -> usize {
        self.points.push(self.follows[branch].clone());
        self.nodes.push((branch, Node::Record(self.points.len() - 1)));
        self.points.len() - 1
    }

    pub fn wait(&mut self, branch: usize, point: usize) {
        for (ours, &theirs) in self.follows[branch].iter_mut().zip(&self.points[point]) {
            *ours = theirs.max(*ours);
        }
        self.nodes.push((branch, Node::Wait(point)));
    }

    /// Whether the first branch follows all the work.
    pub fn are_joined(&self) -> bool {
        self.follows.iter().enumerate().all(|(branch, own)| self.follows[0][branch] == own[branch])
    }
}
