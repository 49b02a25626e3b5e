# Iterative magnitude pruning: 30% of the remaining weights a level, with the learning rate rewound.
schedule: iterative
