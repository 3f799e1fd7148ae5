"""The application of the Celery worker in test_clients.py."""

import os
import sys

from celery import Celery


def make_app(url, queue):
    app = Celery("tests", broker=url, backend="rpc://", set_as_current=False)
    app.conf.update(task_default_queue=queue, task_acks_late=True, worker_prefetch_multiplier=1, control_exchange=queue)

    @app.task(name="add", shared=False)
    def add(a, b):
        return a + b

    @app.task(name="stubborn", bind=True, shared=False)
    def stubborn(self):
        if self.request.retries < 2:
            raise self.retry(countdown=0.1)
        return self.request.retries

    return app


if __name__ == "__main__":
    make_app(os.environ["AMQP_URL"], os.environ["QUEUE"]).worker_main(
        ["worker", "--concurrency=1", "--hostname=one@tests", "--without-mingle", "--loglevel=INFO", *sys.argv[1:]]
    )
