//! Clocks, placement and page policy of the ebbtide GPU memory runtime.
