"""Methods that are in neither paper: `fond+`, `tsda+`, the scikit-learn baselines, and the released form of TSDA."""
