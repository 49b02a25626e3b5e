# Many small cuts within one run.
schedule: gradual
