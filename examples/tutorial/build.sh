preshuffle plan --config run.yaml
preshuffle build --config run.yaml
preshuffle verify out/
