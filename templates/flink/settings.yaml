# For the cluster of cluster.yaml, with its REST port forwarded to this machine:
#   preshuffle build --config templates/flink/settings.yaml --input URL --output URL
workers: 32
# Flink hands a part to Python as one record, which must fit the task manager's heap.
part-size: 64
beam:
  runner: FlinkRunner
  flink_version: "1.20"
  flink_master: localhost:8081
  flink_submit_uber_jar: true
  environment_type: EXTERNAL
  environment_config: localhost:50000
  # Task managers x slots.
  parallelism: 32
  # One Python process for each slot of a task manager.
  sdk_worker_parallelism: 8
